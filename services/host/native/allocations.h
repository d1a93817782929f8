// A bounded set of allocations.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>

#include "services/backend/backend.h"

namespace ga::host {

// Any thread may call it. What is still allocated is freed with it.
class Allocations {
 public:
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };
  using Memory = std::unique_ptr<void, Free>;

  explicit Allocations(std::size_t capacity) : capacity_(capacity), limit_(capacity) {}

  // Null if it does not fit.
  void* allocate(std::size_t bytes) {
    void* memory = nullptr;
    {
      std::lock_guard lock(mutex_);
      if (bytes > limit_ - std::min(used_, limit_)) return nullptr;
      if (posix_memalign(&memory, kAlignment, std::max<std::size_t>(bytes, 1)) != 0) return nullptr;
      used_ += bytes;
      live_.emplace(reinterpret_cast<Address>(memory), Allocation{Memory(memory), bytes});
    }
    return std::memset(memory, kJunk, bytes);
  }

  // Takes an allocation out of the set. The caller decides when it is freed.
  Memory release(Address address) {
    std::lock_guard lock(mutex_);
    auto node = live_.extract(address);
    if (!node) return nullptr;
    used_ -= node.mapped().bytes;
    return std::move(node.mapped().memory);
  }

  bool contains(Address address, std::size_t bytes) {
    std::lock_guard lock(mutex_);
    auto after = live_.upper_bound(address);
    if (after == live_.begin()) return false;
    const auto& [start, allocation] = *--after;
    return bytes <= allocation.bytes && address - start <= allocation.bytes - bytes;
  }

  void cap(std::size_t bytes) {
    std::lock_guard lock(mutex_);
    limit_ = std::min(bytes, capacity_);
  }

 private:
  static constexpr std::size_t kAlignment = 256;
  // A GPU's fresh memory is not zero. This is far from zero as an integer and as any float.
  static constexpr int kJunk = 0xCD;

  struct Allocation {
    Memory memory;
    std::size_t bytes;
  };

  std::mutex mutex_;
  std::map<Address, Allocation> live_;
  const std::size_t capacity_;
  std::size_t limit_, used_ = 0;
};

}  // namespace ga::host
