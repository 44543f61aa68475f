// The thread through which the supervisor takes a process's slabs and gives them back. See ipc/slab_protocol.h.

#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <set>
#include <thread>

#include "ipc/abstract_address.h"
#include "ipc/channel.h"
#include "ipc/lifeline.h"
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

void report_attached() {
  const std::scoped_lock lock(connection().mutex);
  connection().channel->send(encode<SlabMessage>(SlabsAttached{connection().lifeline.emplace().share()}));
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
    report_attached();
  } else {
    heap.finish_attaching();
    report_attached();
  }
  return true;
}

void converse(uint64_t number) {
  const AbstractAddress address(slab_socket_name(number));
  UniqueFd socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (::connect(socket.get(), address.get(), address.size()) != 0) return;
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

void await_signals() {
  sigset_t wanted;
  ::sigemptyset(&wanted);
  ::sigaddset(&wanted, kSlabSignal);
  while (true) {
    siginfo_t info{};
    if (::sigwaitinfo(&wanted, &info) == kSlabSignal) converse(reinterpret_cast<uint64_t>(info.si_value.sival_ptr));
  }
}

// The main process has the thread even without slabs, so that its death too is noticed at once. Its parent is the
// sandbox's init.
[[gnu::constructor]] void watch_main_process() {
  if (::getppid() == 1 && ::getsid(0) == ::getpid()) start_slab_thread();
}

}  // namespace

// The thread blocks every signal, so that it takes none of the program's.
void start_slab_thread() {
  if (has_thread()) return;
  current_connection = new Connection;  // never destroyed, as the thread outlives the program's destructors
  process_with_thread = ::getpid();
  sigset_t all;
  sigset_t before;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread thread(await_signals);
  ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
  ::pthread_setname_np(thread.native_handle(), kSlabThread);
  thread.detach();
  ::on_exit([](int status, void* /*unused*/) { note_exit(status); }, nullptr);
}

void note_exit(int status) {
  if (status == 0 && has_thread()) let_go();
}

void report_freed_slab(cu::Address address) {
  if (!has_thread()) return;
  std::unique_lock lock(connection().mutex);
  if (!connection().lifeline) return;
  connection().freeing.insert(address);
  connection().channel->send(encode<SlabMessage>(SlabFreed{address}));
  connection().answered.wait(lock, [address] { return !connection().freeing.contains(address); });
}

}  // namespace stoker
