// What belongs to the whole process: cores, forks, thread identities and the GIL.
#pragma once

#include <Python.h>
#include <cxxabi.h>

#include <memory>

#include "sync.h"
#include "threads.h"

namespace ga {

inline std::atomic<int> spare_cores{0};

// Once, before any thread can spin.
inline void set_usable_cores(int cores) {
  usable_cores = cores;
  spare_cores.store(cores >= 8 ? cores / 4 : 0);
}

// A long spin. Only a quarter of the cores, and none on a small machine, are spent on these.
template <class Ready>
bool spin_on_spare_core(Spinner& spinner, Nanos budget, Ready ready) {
  bool found = spare_cores.fetch_sub(1) > 0 && spinner.spin(budget, ready);
  spare_cores.fetch_add(1);
  return found;
}

// A shared T that a forked child leaks.
template <class T, class... Args>
std::shared_ptr<T> make_fork_safe(Args&&... args) {
  return {new T(std::forward<Args>(args)...), [origin = ForkMark()](T* p) {
            if (!origin.inherited()) delete p;
          }};
}

// Unlike the system's thread ids, never reused.
inline std::uint64_t thread_serial() {
  static std::atomic<std::uint64_t> last{0};
  thread_local std::uint64_t serial = 0;
  return serial ? serial : serial = ++last;
}

// Once the interpreter is finalising, CPython ends any other thread that asks for the GIL with
// pthread_exit, and unwinding through C++ frames aborts the process. Park that thread for good.
template <class F>
auto or_park(F&& may_take_gil) {
  try {
    return may_take_gil();
  } catch (abi::__forced_unwind&) {
    for (;;) pause();
  }
}

// Set by a thread that has just woken another and is likely to give up the GIL next.
inline std::atomic<bool> gil_handover{false};

inline void announce_handover() {
#ifndef Py_GIL_DISABLED
  gil_handover.store(true, std::memory_order_relaxed);
#endif
}

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {
    gil_handover.store(false, std::memory_order_relaxed);
  }
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    // Asking for a GIL that is still held costs a sleep and a wake-up: more than the whole call.
    thread_local Spinner spinner;
    spinner.spin(8 * kMicro, [] { return !gil_handover.load(std::memory_order_relaxed); });
    or_park([this] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_;
};

}  // namespace ga
