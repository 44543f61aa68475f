/* The Stoker worker library: named regions of memory that outlive the process, and snapshots that leave them out.
 *
 *   stoker_connect
 *   stoker_region_open, and if it must be filled: fill it, stoker_region_commit      for each region
 *   stoker_warm
 *   whenever stoker_fd is readable: stoker_poll, and on STOKER_EVENT_DETACH, stoker_suspend
 *
 * Outside Stoker the same calls work: regions are private to the process, and no event ever comes.
 * Any thread may call, one at a time; stoker_fault and stoker_last_error may be called at any time. */
#ifndef STOKER_H
#define STOKER_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define STOKER_API __attribute__((visibility("default")))

typedef struct stoker_worker stoker_worker;
typedef struct stoker_region stoker_region; /* belongs to its worker */

typedef enum stoker_status {
  STOKER_OK = 0,
  STOKER_FAILED = 1,   /* trying again may work */
  STOKER_BAD_INPUT = 2 /* the arguments or the order of the calls are wrong */
} stoker_status;

/* One line about this thread's last call that failed, valid until its next such call. */
STOKER_API const char* stoker_last_error(void);

/* Takes over the socket that STOKER_FD names and removes that variable, so call it once, before threads that read the
 * environment are started. */
STOKER_API stoker_status stoker_connect(stoker_worker** worker);
/* Unmaps the worker's regions and closes its socket. NULL is allowed. */
STOKER_API void stoker_disconnect(stoker_worker* worker);
STOKER_API bool stoker_supervised(const stoker_worker* worker);

enum {
  STOKER_REGION_CREATE = 1,  /* create the region if nobody has; without this flag, wait until somebody has */
  STOKER_REGION_WRITABLE = 2 /* this process writes it after the commit; others may only if its creator does */
};

typedef struct stoker_region_options {
  const char* name;       /* names that begin with "shared/" are common to all workers */
  const char* device;     /* "cpu", "cpu:N" or "cuda:N"; a GPU's primary context is used */
  uint64_t bytes;         /* the size if this process creates it; an existing region keeps its own */
  uint64_t reserve_bytes; /* addresses to keep if more than the size, for a writable region that may come back larger */
  uint32_t flags;
} stoker_region_options;

/* Maps a region, waiting while another process fills it. Each name is opened once, before stoker_warm. */
STOKER_API stoker_status stoker_region_open(stoker_worker* worker, const stoker_region_options* options,
                                            stoker_region** region);
/* True if this process created the region and has yet to commit it. New GPU memory has unspecified contents. */
STOKER_API bool stoker_region_must_fill(const stoker_region* region);
/* The address never changes. The size of a writable region may, in stoker_suspend. */
STOKER_API void* stoker_region_data(const stoker_region* region);
STOKER_API uint64_t stoker_region_size(const stoker_region* region);
/* Waits for this process's GPU work, makes a read-only region read-only, and lets other processes have it. */
STOKER_API stoker_status stoker_region_commit(stoker_worker* worker, stoker_region* region);

/* Says that warm-up is over and every region committed. From now on a snapshot may be asked for. */
STOKER_API stoker_status stoker_warm(stoker_worker* worker);

typedef enum stoker_event {
  STOKER_EVENT_NONE = 0,
  STOKER_EVENT_DETACH = 1, /* stop using the regions and the GPU, then call stoker_suspend */
  STOKER_EVENT_GONE = 2    /* the supervisor has gone: exit */
} stoker_event;

/* Readable when stoker_poll has news. Outside Stoker it is -1, which poll(2) ignores. */
STOKER_API int stoker_fd(const stoker_worker* worker);
/* Never waits. STOKER_EVENT_DETACH is repeated until stoker_suspend is called. */
STOKER_API stoker_status stoker_poll(stoker_worker* worker, stoker_event* event);
/* Detaches the regions, waits while the process is checkpointed, dumped and restored, and attaches them where they
 * were. It may return days later, and in several copies of the process. No thread may touch a region meanwhile. After
 * a failure the regions are unusable: report the fault and exit. */
STOKER_API stoker_status stoker_suspend(stoker_worker* worker);

typedef enum stoker_fault_kind {
  STOKER_FAULT_FAILED = 0,    /* a successor may do better */
  STOKER_FAULT_BAD_INPUT = 1, /* the model or the settings cannot work: do not restart */
  STOKER_FAULT_BAD_MEMORY = 2 /* an illegal address or the like: writable regions may be corrupt */
} stoker_fault_kind;

/* Tells the supervisor why the process is about to exit. */
STOKER_API stoker_status stoker_fault(stoker_worker* worker, stoker_fault_kind kind, const char* message);

#ifdef __cplusplus
}
#endif

#endif
