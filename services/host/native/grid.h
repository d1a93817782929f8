// One launch while it runs.
#pragma once

#include <atomic>
#include <barrier>
#include <cstdint>

#include "device_status.h"
#include "library.h"

namespace ga::host {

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

  // Of a cooperative grid. A block that ends or traps drops out, so the others never wait for it.
  std::barrier<>* barrier = nullptr;
  const std::uint64_t blocks = volume(geometry.grid);
  std::atomic<std::uint64_t> claimed{0};
  unsigned helpers = 0;  // Guarded by the mutex of BlockWorkers.

  bool abandoned() const { return device_status.fault() != kOk || stream_closing; }
};

}  // namespace ga::host
