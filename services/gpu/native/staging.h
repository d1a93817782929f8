// The way from pageable memory to the device and back: a bounded amount of pinned memory, and
// threads to copy through it. Nothing here touches Python.
#pragma once

#include <map>
#include <thread>

#include "memory.h"

namespace ga {

// Pinned memory for small copies. Any thread takes and returns pieces.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  static constexpr std::size_t kBytes = 16 << 20;
  static constexpr std::size_t kLargestPiece = 1 << 20;
  using Piece = std::shared_ptr<std::byte>;

  Arena(std::shared_ptr<Heap> heap, void* pinned);
  ~Arena() { heap_->release_pinned(base_); }

  // Null if the piece is too large, or there is no room just now.
  Piece take(std::size_t bytes);

 private:
  void give_back(std::size_t start, std::size_t size);

  const std::shared_ptr<Heap> heap_;
  std::byte* const base_;
  Mutex mutex_;
  std::map<std::size_t, std::size_t> gaps_;  // Start to size.
};

// A memcpy that several threads share: one core cannot keep up with the bus.
class Copiers {
 public:
  ~Copiers() { stop(); }
  // `fresh` says that `to` may never have been touched.
  void copy(void* to, const void* from, std::size_t bytes, bool fresh);
  void stop();

 private:
  bool copy_one_slice();
  void work();

  std::mutex turn_;  // One shared copy at a time. Guards `threads_`.
  std::vector<std::thread> threads_;
  Mutex mutex_;  // Guards the next three.
  std::size_t slice_ = 1;
  std::byte* to_ = nullptr;
  const std::byte* from_ = nullptr;
  std::atomic<std::size_t> unclaimed_{0};
  std::atomic<std::size_t> unfinished_{0};
  std::atomic<bool> stopped_{false};
  Wakeup work_, done_;
};

// One part of a large copy, as the argument of Backend::call.
struct Chunk {
  Copiers* copiers;
  void* to;
  const void* from;
  std::size_t bytes;
  bool fresh;

  static void run(void* self) {
    auto& chunk = *static_cast<Chunk*>(self);
    chunk.copiers->copy(chunk.to, chunk.from, chunk.bytes, chunk.fresh);
  }
};

}  // namespace ga
