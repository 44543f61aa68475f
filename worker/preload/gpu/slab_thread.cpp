// The thread through which the supervisor takes a process's slabs and gives them back. See ipc/slab_protocol.h.

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <future>
#include <set>
#include <thread>

#include "ipc/channel.h"
#include "ipc/lifeline.h"
#include "ipc/slab_call.h"
#include "worker/preload/gpu/slab_heap.h"

namespace stoker {
namespace {

struct Connection {
  std::mutex mutex;
  std::condition_variable answered;
  std::optional<Channel> channel;
  std::optional<Lifeline> lifeline;  // held while the supervisor has this process's slabs
  std::set<cu::Address> freeing;
};

// A forked child has no thread, and must leave its copy of the connection alone.
std::atomic<pid_t> process_with_thread;
Connection* current_connection = nullptr;

Connection& connection() { return *current_connection; }
bool has_thread() { return process_with_thread == ::getpid(); }

void send(const SlabMessage& message) {
  const std::scoped_lock lock(connection().mutex);
  connection().channel->send(encode(message));
}

void let_go() {
  const std::scoped_lock lock(connection().mutex);
  connection().lifeline.reset();
  connection().freeing.clear();
  connection().answered.notify_all();
}

void report_attached(std::string obstacle = {}) {
  const bool shares = SlabHeap::of_this_process().shares_memory();
  const std::scoped_lock lock(connection().mutex);
  connection().channel->send(
      encode<SlabMessage>(SlabsAttached{connection().lifeline.emplace().share(), shares, std::move(obstacle)}));
}

// False once the slabs are detached: a snapshot must then find the connection closed.
bool carry_out(const SlabMessage& message) {
  SlabHeap& heap = SlabHeap::of_this_process();
  if (const auto* slab = std::get_if<Slab>(&message)) {
    heap.attach(*slab);
  } else if (const auto* freed = std::get_if<SlabFreed>(&message)) {
    const std::scoped_lock lock(connection().mutex);
    connection().freeing.erase(freed->address);
    connection().answered.notify_all();
  } else if (const auto* share = std::get_if<ShareSlabs>(&message)) {
    heap.share(share->keep_mapped, [](Slab each) { send(std::move(each)); });
    if (!share->keep_mapped) return false;
    report_attached(heap.obstacle());
  } else {
    heap.finish_attaching();
    report_attached();
  }
  return true;
}

void converse(UniqueFd socket) {
  std::unique_lock lock(connection().mutex);
  Channel& channel = connection().channel.emplace(std::move(socket));
  lock.unlock();
  std::optional<SlabMessage> last_word;
  try {
    while (!last_word) {
      std::optional<Frame> frame = channel.receive();
      if (!frame) break;
      if (!carry_out(decode<SlabMessage>(std::move(*frame)))) last_word = SlabsDetached{};
    }
  } catch (const Error& error) {
    last_word = SlabFailure{error.what()};
  }
  let_go();
  if (last_word) send(*last_word);
  lock.lock();
  connection().channel.reset();
}

// The main process has the thread even without slabs, so that its death too is noticed at once. Its parent is the
// sandbox's init.
[[gnu::constructor]] void watch_main_process() {
  if (::getppid() == 1 && ::getsid(0) == ::getpid()) start_slab_thread();
}

}  // namespace

// The thread blocks every signal, so that it takes none of the program's.
pid_t start_answering(const char* name, void (*converse)(UniqueFd socket)) {
  sigset_t all;
  sigset_t before;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  std::promise<pid_t> started;
  std::future<pid_t> id = started.get_future();
  std::thread([name, converse, started = std::move(started)]() mutable {
    ::pthread_setname_np(::pthread_self(), name);
    started.set_value(::gettid());
    while (true) {
      if (UniqueFd socket = answer_slab_call()) converse(std::move(socket));
    }
  }).detach();
  ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return id.get();
}

void start_slab_thread() {
  if (has_thread()) return;
  current_connection = new Connection;  // never destroyed, as the thread outlives the program's destructors
  process_with_thread = ::getpid();
  start_answering(kSlabThread, converse);
  ::on_exit([](int status, void* /*unused*/) { note_exit(status); }, nullptr);
}

void note_exit(int status) {
  if (status == 0 && has_thread()) let_go();
}

void report_freed_slab(std::optional<uint64_t> address) {
  if (!address || !has_thread()) return;
  std::unique_lock lock(connection().mutex);
  if (!connection().lifeline) return;
  connection().freeing.insert(*address);
  connection().channel->send(encode<SlabMessage>(SlabFreed{*address}));
  connection().answered.wait(lock, [address] { return !connection().freeing.contains(*address); });
}

}  // namespace stoker
