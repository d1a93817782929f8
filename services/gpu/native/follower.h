// Keeps the runner on the last-level cache of its main sender: every command crosses from one to
// the other, and crossing between caches costs several times more. Only the runner uses it.
#pragma once

#include <sched.h>

#include <vector>

#include "actors/native/sync.h"

namespace ga {

class Follower {
 public:
  // `caches[cpu]` numbers that CPU's cache, or is -1 where the runner should not go.
  explicit Follower(std::vector<int> caches) : caches_(std::move(caches)) {}

  bool active() const { return !caches_.empty(); }

  // Counts a sender's CPU. Returns the cache to move to from `own_cpu`, or -1.
  int vote(int sender_cpu, int own_cpu) {
    int cache = cache_of(sender_cpu);
    if (lead_ == 0) favourite_ = cache;
    lead_ += cache == favourite_ ? 1 : -1;
    if (lead_ < kLead) return -1;
    lead_ = 0;
    return favourite_ == cache_of(own_cpu) ? -1 : favourite_;
  }

  // Moves the thread without pinning it, so that threads and processes that services start from
  // it inherit no narrowed mask.
  void follow(int sender_cpu) {
    int cache = vote(sender_cpu, sched_getcpu());
    cpu_set_t allowed, near;
    if (cache < 0 || now() < next_move_ || sched_getaffinity(0, sizeof allowed, &allowed)) return;
    next_move_ = now() + kRest;
    CPU_ZERO(&near);
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (cache_of(cpu) == cache && cpu != sender_cpu && CPU_ISSET(cpu, &allowed))
        CPU_SET(cpu, &near);
    }
    if (sched_setaffinity(0, sizeof near, &near) == 0)
      sched_setaffinity(0, sizeof allowed, &allowed);
  }

 private:
  static constexpr int kLead = 8;
  static constexpr Nanos kRest = 20 * kMilli;

  int cache_of(int cpu) const { return cpu >= 0 && cpu < int(caches_.size()) ? caches_[cpu] : -1; }

  const std::vector<int> caches_;
  int favourite_ = -1;
  int lead_ = 0;
  Nanos next_move_ = 0;
};

}  // namespace ga
