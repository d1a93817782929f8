// Starting native threads, and knowing when a fork has left them behind. Nothing here touches
// Python.
#pragma once

#include <pthread.h>
#include <signal.h>

#include <atomic>
#include <cstdint>
#include <thread>
#include <utility>

namespace ga {

// What a bad address, an integer division by zero or a bad instruction raises.
inline constexpr int kCrashSignals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};

// Starts a thread that takes no signal but its own crash, so that Python's main thread gets them.
template <class Body>
std::thread start_thread(const char* name, Body body) {
  struct SignalsBlocked {
    sigset_t before;
    SignalsBlocked() {
      sigset_t all;
      sigfillset(&all);
      for (const int signal : kCrashSignals) sigdelset(&all, signal);
      pthread_sigmask(SIG_SETMASK, &all, &before);
    }
    ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
  } blocked;
  return std::thread([name, body = std::move(body)] {
    pthread_setname_np(pthread_self(), name);
    body();
  });
}

// Goes up in each forked child.
inline std::atomic<std::uint32_t> fork_count{0};
inline const bool counts_forks = pthread_atfork(nullptr, nullptr, [] { ++fork_count; }) == 0;

// Marks the process that made an object. In a forked child the object's locks may be held for
// good and its threads are gone, so it must be neither used nor destroyed.
class ForkMark {
 public:
  bool inherited() const { return forks_ != fork_count.load(std::memory_order_relaxed); }

 private:
  std::uint32_t forks_ = fork_count.load(std::memory_order_relaxed);
};

}  // namespace ga
