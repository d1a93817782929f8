// The state behind a Call. Invariant: a ticket is settled exactly once, by whoever claims it, and
// settling needs no GIL and takes no lock that Python code can hold.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "notifier.h"

namespace ga {

// An error made without the GIL. One failure may end many tickets.
struct Failure {
  std::string type;                    // The name of a class in _errors.py.
  std::vector<std::string> arguments;  // For that class.
  std::atomic<bool> observed{false};
};
using FailurePtr = std::shared_ptr<Failure>;

inline FailurePtr make_failure(std::string type, std::vector<std::string> arguments) {
  auto failure = std::make_shared<Failure>();
  failure->type = std::move(type);
  failure->arguments = std::move(arguments);
  return failure;
}

class Ticket;

// Fired once, on the settling thread, which may not hold the GIL; then deleted.
struct Watcher {
  virtual ~Watcher() = default;
  virtual void fire(Ticket&) = 0;
  Watcher* next = nullptr;
};

class Ticket {
 public:
  enum Flag : std::uint32_t {
    kStarted = 1,           // Too late to cancel.
    kIssued = 2,            // No longer needs its runner.
    kClaimed = 4,           // Someone is settling it.
    kDone = 8,              //
    kSleepers = 16,         // Someone waits in the kernel.
    kCancelRequested = 32,  //
    kOnGpu = 64             // What it waits for needs none of the host's cores.
  };

  explicit Ticket(std::uint32_t flags = 0) : state_(flags) {}
  Ticket(const Ticket&) = delete;
  virtual ~Ticket();

  void retain() { refs_.fetch_add(1, std::memory_order_relaxed); }
  void release() {
    if (refs_.fetch_sub(1, std::memory_order_acq_rel) == 1 && !origin.inherited()) delete this;
  }

  bool has(std::uint32_t flags) const { return state_.load() & flags; }
  bool done() const { return has(kDone); }
  void set(Flag flag) { state_.fetch_or(flag); }
  // Sets `flag` unless any of `unless` is set.
  bool try_set(Flag flag, std::uint32_t unless);

  bool claim() { return try_set(kClaimed, kClaimed); }
  // By the claimer. A runner that is about to take its next message may put off waking sleepers
  // until then: woken while it still holds the GIL, they would only go back to sleep on that.
  void publish(FailurePtr failure, bool wake_later = false);
  static void wake_put_off();
  void settle(FailurePtr failure = nullptr) {
    if (claim()) publish(std::move(failure));
  }
  const FailurePtr& failure() const { return failure_; }  // Once done.

  // Runs `fire(ticket)` when it is settled, or now if it has been.
  template <class F>
  void watch(F fire) {
    struct Closure : Watcher {
      explicit Closure(F f) : f(std::move(f)) {}
      void fire(Ticket& ticket) override { f(ticket); }
      F f;
    };
    add(new Closure(std::move(fire)));
  }

  // With the GIL, which it gives up. 1 if done, 0 on a time-out, -1 if a signal handler raised.
  // Rings `first` once the GIL is free, for the same reason.
  int wait(Nanos longest, Bell* first = nullptr);

  // Owns a Python object until the ticket is settled, or the object is taken back.
  void keep(PyObject* owned) { kept_.store(owned); }
  PyObject* take_kept() { return kept_.load() ? kept_.exchange(nullptr) : nullptr; }

  const Origin origin{};

 private:
  void add(Watcher*);
  void sleep(Nanos longest);
  void drop_kept();

  std::atomic<std::uint32_t> state_;
  std::atomic<std::uint32_t> refs_{1};
  std::atomic<std::uint32_t> waiters_{0};
  std::atomic<Watcher*> watchers_{nullptr};
  std::atomic<PyObject*> kept_{nullptr};
  FailurePtr failure_;
};

}  // namespace ga
