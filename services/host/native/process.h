// Threads, time and forks.
#pragma once

#include <pthread.h>
#include <signal.h>

#include <atomic>
#include <chrono>
#include <thread>
#include <utility>

#include "crash_report.h"

namespace ga::host {

inline long long nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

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

// Remembers which process made an object. A forked child has the object's locks, perhaps held,
// and none of its threads, so it must leave the object alone.
class ForkMark {
 public:
  ForkMark() {
    [[maybe_unused]] static const int registered =
        pthread_atfork(nullptr, nullptr, [] { ++forks_; });
  }
  bool inherited() const { return forks_.load(std::memory_order_relaxed) != forks_at_birth_; }

 private:
  static inline std::atomic<unsigned> forks_{0};
  const unsigned forks_at_birth_ = forks_;
};

}  // namespace ga::host
