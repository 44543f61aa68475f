// Preloaded into llama-server. It reports each token that a marked request draws, and makes a successor draw the same
// ones. It adds two samplers to the request's chain through llama.cpp's C interface: the first knows which token is
// due, and the last puts it in place of the one drawn. The samplers between them run as usual, so a seeded generator
// ends where it was. llama-server samples on one thread.

#include <dlfcn.h>
#include <inttypes.h>
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "ipc/llama_protocol.h"

// What this file needs of llama.h.
typedef struct {
  int32_t token;
  float bias;
} Bias;

typedef struct {
  struct {
    int32_t token;
    float logit;
    float probability;
  }* data;
  size_t size;
  int64_t selected;
} Candidates;

typedef struct Sampler Sampler;

typedef struct {
  const char* (*name)(const Sampler*);
  void (*accept)(Sampler*, int32_t);
  void (*apply)(Sampler*, Candidates*);
  void (*reset)(Sampler*);
  Sampler* (*clone)(const Sampler*);
  void (*free)(Sampler*);
  void* optional[16];
} Methods;

struct Sampler {
  const Methods* methods;
  void* state;
};

#pragma weak llama_sampler_init
#pragma weak llama_sampler_chain_n
#pragma weak llama_sampler_chain_get
#pragma weak llama_sampler_chain_remove
Sampler* llama_sampler_init(const Methods* methods, void* state);
int llama_sampler_chain_n(const Sampler* chain);
Sampler* llama_sampler_chain_get(Sampler* chain, int32_t index);
Sampler* llama_sampler_chain_remove(Sampler* chain, int32_t index);

enum { kNoToken = -1, kRecentKeys = 1024 };

typedef struct {
  uint64_t socket_name;
  struct StokerDraw next;
  size_t known;
  int32_t tokens[];  // that the predecessors drew
} Replay;

static Replay* made;     // from a request's biases, for the chain that is being built
static Replay* drawing;  // whose chain is being applied
static int32_t due;

static Replay* allocate_replay(size_t known) {
  Replay* replay = calloc(1, sizeof(Replay) + (known * sizeof(int32_t)));
  if (replay == NULL) abort();
  replay->known = known;
  return replay;
}

static const char* name_of(const Sampler* sampler) {
  (void)sampler;
  return "stoker";
}

// A token that a grammar has ruled out is never forced, since llama-server would abort, and any client can send the
// mark.
static void begin_draw(Sampler* sampler, Candidates* candidates) {
  drawing = sampler->state;
  due = drawing->next.position < drawing->known ? drawing->tokens[drawing->next.position] : kNoToken;
  const bool allowed = due >= 0 && (size_t)due < candidates->size && candidates->data[due].token == due &&
                       candidates->data[due].logit != -INFINITY;
  if (!allowed) due = kNoToken;
}

// A socket that stayed open would be in the way of a snapshot.
static void report(const Replay* replay) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  const int length = snprintf(address.sun_path + 1, sizeof address.sun_path - 1, STOKER_DRAW_SOCKET "%016" PRIx64,
                              replay->socket_name);
  const int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (fd < 0) return;
  sendto(fd, &replay->next, sizeof replay->next, MSG_NOSIGNAL, (const struct sockaddr*)&address,
         (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length));
  close(fd);
}

static void end_draw(Sampler* sampler, Candidates* candidates) {
  (void)sampler;
  if (candidates->selected < 0) return;
  if (due != kNoToken) {
    candidates->data[candidates->selected].token = due;
  } else {
    drawing->next.token = candidates->data[candidates->selected].token;
    report(drawing);
  }
  ++drawing->next.position;
}

static void rewind_replay(Sampler* sampler) { ((Replay*)sampler->state)->next.position = 0; }

static Sampler* clone_replay(const Sampler* sampler) {
  const Replay* replay = sampler->state;
  Replay* copy = allocate_replay(replay->known);
  memcpy(copy, replay, sizeof(Replay) + (replay->known * sizeof(int32_t)));
  return llama_sampler_init(sampler->methods, copy);
}

static void free_replay(Sampler* sampler) { free(sampler->state); }

static const Methods kFirst = {
    .name = name_of, .apply = begin_draw, .reset = rewind_replay, .clone = clone_replay, .free = free_replay};
static const Methods kLast = {.name = name_of, .apply = end_draw};

static uint32_t count_sampler(uint64_t key) {
  static struct {
    uint64_t key;
    uint32_t samplers;
  } recent[kRecentKeys];
  static size_t oldest;
  for (size_t i = 0; i < kRecentKeys; ++i) {
    if (recent[i].key == key) return recent[i].samplers++;
  }
  recent[oldest].key = key;
  recent[oldest].samplers = 1;
  oldest = (oldest + 1) % kRecentKeys;
  return 0;
}

// Zero if the entries have run out.
static uint64_t take_number(const Bias** next, const Bias* end) {
  uint64_t number = 0;
  if (end - *next < 8) return 0;
  for (int shift = 0; shift < 64; shift += 8) number |= (uint64_t)((*next)++->token & 0xff) << shift;
  return number;
}

static Replay* read_replay(const Bias* next, const Bias* end) {
  if (take_number(&next, end) != kStokerDrawMark) return NULL;
  const uint64_t socket_name = take_number(&next, end);
  const uint64_t key = take_number(&next, end);
  const uint32_t sampler = count_sampler(key);
  const bool has_drawn = sampler < take_number(&next, end);
  uint64_t known = 0;
  for (uint32_t i = 0; has_drawn && i <= sampler; ++i) {
    next += known;
    known = take_number(&next, end);
    if (known > (uint64_t)(end - next)) return NULL;
  }
  Replay* replay = allocate_replay(known);
  replay->socket_name = socket_name;
  replay->next.key = key;
  replay->next.sampler = sampler;
  for (size_t i = 0; i < known; ++i) replay->tokens[i] = next[i].token;
  return replay;
}

__attribute__((visibility("default"))) Sampler* llama_sampler_init_logit_bias(int32_t vocabulary, int32_t count,
                                                                              const Bias* biases) {
  Sampler* (*real)(int32_t, int32_t, const Bias*) = dlsym(RTLD_NEXT, "llama_sampler_init_logit_bias");
  free(made);
  made = count > 0 && llama_sampler_init != NULL ? read_replay(biases, biases + count) : NULL;
  return real(vocabulary, count, biases);
}

// The sampler of the biases is the first that is added to a chain.
__attribute__((visibility("default"))) void llama_sampler_chain_add(Sampler* chain, Sampler* sampler) {
  void (*real)(Sampler*, Sampler*) = dlsym(RTLD_NEXT, "llama_sampler_chain_add");
  const int count = llama_sampler_chain_n(chain);
  Sampler* last = NULL;
  if (made != NULL) {
    real(chain, llama_sampler_init(&kFirst, made));
    made = NULL;
    last = llama_sampler_init(&kLast, NULL);
  } else if (count > 0 && llama_sampler_chain_get(chain, count - 1)->methods == &kLast) {
    last = llama_sampler_chain_remove(chain, count - 1);
  }
  real(chain, sampler);
  if (last != NULL) real(chain, last);
}
