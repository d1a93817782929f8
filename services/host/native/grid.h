// One launch while it runs.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>

#include "device_status.h"
#include "library.h"

namespace ga::host {

// The barrier of a cooperative grid. Each block's OS thread is a member until it leaves.
class GridBarrier {
 public:
  explicit GridBarrier(std::uint64_t members) : members_(members) {}

  void arrive_and_wait() {
    std::unique_lock lock(mutex_);
    const auto round = round_;
    ++arrived_;
    open_if_complete();
    opened_.wait(lock, [&] { return round_ != round; });
  }

  // A block that ends or traps leaves, so the others never wait for it.
  void leave(std::uint64_t members = 1) {
    std::lock_guard lock(mutex_);
    members_ -= members;
    open_if_complete();
  }

 private:
  void open_if_complete() {
    if (arrived_ < members_) return;
    arrived_ = 0;
    ++round_;
    opened_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable opened_;
  std::uint64_t members_, arrived_ = 0, round_ = 0;
};

inline std::uint64_t volume(const std::uint32_t (&size)[3]) {
  return std::uint64_t{size[0]} * size[1] * size[2];
}

// Lives on the stack of its stream's thread, which outwaits every thread that it shares it with.
struct Grid {
  Kernel& kernel;
  const Geometry& geometry;
  const std::byte* params;
  const std::uint32_t* offsets;
  DeviceStatus& device_status;
  const std::atomic<bool>& stream_closing;

  GridBarrier* barrier = nullptr;
  const std::uint64_t blocks = volume(geometry.grid);
  std::atomic<std::uint64_t> claimed{0};
  unsigned helpers = 0;  // Guarded by the mutex of BlockWorkers.

  bool abandoned() const { return device_status.fault() != kOk || stream_closing; }
};

}  // namespace ga::host
