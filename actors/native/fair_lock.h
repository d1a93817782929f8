// The lock of the lock kinds: fair, reentrant, and shared or exclusive.
//
// A request is a CallState, settled when granted, so a thread waits for it as for any Call.
// leave() is right whether or not the request was made or granted, so a `finally` that calls it is
// safe wherever Ctrl-C lands.
#pragma once

#include <deque>

#include "call_state.h"

namespace ga {

class FairLock {
 public:
  // With a priority, it passes the waiting requests that have a lower one, back to any without.
  void enter(CallState& call_state, bool shared, std::optional<double> priority = {}) {
    std::lock_guard lock(mutex_);
    Request request{Ref(&call_state), thread_serial(), shared, priority};
    ++entered_;
    auto mine = [&](Request& r) { return r.thread == request.thread && r.call_state->done(); };
    if (std::ranges::any_of(line_, mine)) {
      call_state.settle();
      line_.push_front(std::move(request));
    } else {
      // A signal handler or a finaliser must go ahead of the wait that it has interrupted.
      auto place = std::ranges::find(line_, request.thread, &Request::thread);
      auto passes = [&](Request& r) {
        return priority && r.priority && *priority > *r.priority && !r.call_state->done();
      };
      while (place != line_.begin() && passes(*std::prev(place))) --place;
      line_.insert(place, std::move(request));
      grant();
    }
  }

  // Runs `brief`, which takes no time and no GIL, as if under the lock; unless that means waiting.
  template <class Brief>
  bool if_free(bool shared, Brief brief) {
    std::lock_guard lock(mutex_);
    auto mine = [](Request& r) { return r.thread == thread_serial() && r.call_state->done(); };
    bool shares = shared && std::ranges::all_of(line_, &Request::shared);
    return (line_.empty() || shares || std::ranges::any_of(line_, mine)) && brief();
  }

  void leave(const CallState& call_state) {
    if (origin_.inherited()) return;
    std::lock_guard lock(mutex_);
    std::erase_if(line_, [&](const Request& r) { return r.call_state.get() == &call_state; });
    grant();
  }

  // The threads that must leave before this request is granted.
  std::vector<std::uint64_t> ahead_of(const CallState& call_state) {
    std::lock_guard lock(mutex_);
    std::vector<std::uint64_t> threads;
    auto mine =
        std::ranges::find(line_, &call_state, [](Request& r) { return r.call_state.get(); });
    for (auto r = line_.begin(); mine != line_.end() && r != mine; ++r) {
      if (!(r->shared && mine->shared)) threads.push_back(r->thread);
    }
    return threads;
  }

  // Fails every request that has not been granted.
  void fail_waiting(const ErrorPtr& failure) {
    std::lock_guard lock(mutex_);
    while (!line_.empty() && !line_.back().call_state->done()) {
      line_.back().call_state->settle(failure);
      line_.pop_back();
    }
  }

  std::size_t waiting() {
    std::lock_guard lock(mutex_);
    return std::ranges::count_if(line_, [](Request& r) { return !r.call_state->done(); });
  }

  // How many requests it has ever had, or -1 while any stands.
  std::int64_t idle_mark() {
    std::lock_guard lock(mutex_);
    return line_.empty() ? entered_ : -1;
  }

 private:
  struct Request {
    Ref<CallState> call_state;
    std::uint64_t thread;
    bool shared;
    std::optional<double> priority;
  };

  // The granted requests are always a prefix of the line.
  void grant() {
    bool first = true, all_shared = true;
    for (Request& request : line_) {
      all_shared &= request.shared;
      if (!std::exchange(first, false) && !all_shared) break;
      request.call_state->settle();
    }
  }

  const ForkMark origin_{};
  Mutex mutex_;
  std::deque<Request> line_;
  std::int64_t entered_ = 0;
};

}  // namespace ga
