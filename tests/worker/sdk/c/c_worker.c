/* A worker in C. It prints the size and the last byte of its region at the start and after each snapshot. */

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <stoker.h>

static stoker_worker* worker;

static void expect(stoker_status status, stoker_status wanted) {
  if (status == wanted) return;
  fprintf(stderr, "status %d: %s\n", status, stoker_last_error());
  exit(1);
}

static void misuse(void) {
  const stoker_region_options nameless = {.device = "cpu"};
  const stoker_region_options unknown_flag = {.name = "kv", .device = "cpu", .flags = 64};
  stoker_region* region;
  expect(stoker_connect(NULL), STOKER_BAD_INPUT);
  expect(stoker_region_open(worker, NULL, &region), STOKER_BAD_INPUT);
  expect(stoker_region_open(worker, &nameless, &region), STOKER_BAD_INPUT);
  expect(stoker_region_open(worker, &unknown_flag, &region), STOKER_BAD_INPUT);
  expect(stoker_region_commit(worker, region), STOKER_BAD_INPUT);
  expect(stoker_suspend(worker), STOKER_BAD_INPUT);
  expect(stoker_warm(NULL), STOKER_BAD_INPUT);
}

static void report(const char* data, uint64_t size) {
  printf("%llu %d\n", (unsigned long long)size, data[size - 1]);
  fflush(stdout);
}

int main(void) {
  expect(stoker_connect(&worker), STOKER_OK);
  misuse();

  const stoker_region_options options = {"kv", "cpu:1", 100, 1 << 20, STOKER_REGION_CREATE | STOKER_REGION_WRITABLE};
  stoker_region* region;
  expect(stoker_region_open(worker, &options, &region), STOKER_OK);
  char* data = stoker_region_data(region);
  if (stoker_region_must_fill(region)) {
    data[99] = 42;
    expect(stoker_region_commit(worker, region), STOKER_OK);
  }
  expect(stoker_warm(worker), STOKER_OK);
  report(data, stoker_region_size(region));

  stoker_event event = STOKER_EVENT_NONE;
  while (stoker_supervised(worker) && event != STOKER_EVENT_GONE) {
    struct pollfd news = {.fd = stoker_fd(worker), .events = POLLIN};
    poll(&news, 1, -1);
    expect(stoker_poll(worker, &event), STOKER_OK);
    if (event != STOKER_EVENT_DETACH) continue;
    expect(stoker_suspend(worker), STOKER_OK);
    report(data, stoker_region_size(region));
  }
  stoker_disconnect(worker);
  return 0;
}
