#include "staging.h"

#include <cstring>

namespace ga {
namespace {

constexpr std::size_t kSlice = 256 << 10;
// A fresh array is faulted in a huge page at a time, and threads that share one each clear it.
constexpr std::size_t kHugePage = 2 << 20;
constexpr int kMostCopiers = 8;  // With the caller. More only fight over memory bandwidth.

}  // namespace

Arena::Arena(std::shared_ptr<Heap> heap, void* pinned)
    : heap_(std::move(heap)), base_(static_cast<std::byte*>(pinned)), gaps_{{0, kBytes}} {}

Arena::Piece Arena::take(std::size_t bytes) {
  if (bytes > kLargestPiece || heap_->origin.inherited()) return nullptr;
  std::size_t size = (bytes / kCacheLine + 1) * kCacheLine, start;
  {
    std::lock_guard lock(mutex_);
    auto gap = std::ranges::find_if(gaps_, [&](auto& g) { return g.second >= size; });
    if (gap == gaps_.end()) return nullptr;
    start = gap->first + (gap->second -= size);
    if (gap->second == 0) gaps_.erase(gap);
  }
  return {base_ + start,
          [self = shared_from_this(), start, size](std::byte*) { self->give_back(start, size); }};
}

void Arena::give_back(std::size_t start, std::size_t size) {
  if (heap_->origin.inherited()) return;
  std::lock_guard lock(mutex_);
  auto next = gaps_.lower_bound(start);
  if (next != gaps_.end() && next->first == start + size) {
    size += next->second;
    next = gaps_.erase(next);
  }
  if (next != gaps_.begin() && std::prev(next)->first + std::prev(next)->second == start) {
    std::prev(next)->second += size;
  } else {
    gaps_.emplace_hint(next, start, size);
  }
}

void Copiers::copy(void* to, const void* from, std::size_t bytes, bool fresh) {
  std::unique_lock turn(turn_, std::try_to_lock);
  if (!turn || bytes < 4 * kSlice || stopped_.load()) {
    std::memcpy(to, from, bytes);
    return;
  }
  if (threads_.empty()) {
    try {
      for (int i = 1; i < std::min(usable_cores / 2, kMostCopiers); ++i) {
        threads_.push_back(start_thread("ga-copier", [this] { work(); }));
      }
    } catch (const std::system_error&) {
      // Fewer threads are only slower.
    }
  }
  {
    std::lock_guard lock(mutex_);
    to_ = static_cast<std::byte*>(to);
    from_ = static_cast<const std::byte*>(from);
    slice_ = fresh && bytes > 2 * kHugePage ? kHugePage : kSlice;
    unfinished_.store(bytes);
    unclaimed_.store(bytes);
  }
  work_.ring();
  while (copy_one_slice()) {
  }
  auto finished = [this] { return unfinished_.load() == 0; };
  for (Spinner spinner; !spinner.spin(200 * kMicro, finished);) done_.sleep(kForever, finished);
}

bool Copiers::copy_one_slice() {
  std::unique_lock lock(mutex_);
  std::size_t bytes = std::min(unclaimed_.load(), slice_ - reinterpret_cast<Address>(to_) % slice_);
  if (bytes == 0) return false;
  unclaimed_ -= bytes;
  std::byte* to = std::exchange(to_, to_ + bytes);
  const std::byte* from = std::exchange(from_, from_ + bytes);
  lock.unlock();
  std::memcpy(to, from, bytes);
  if (unfinished_.fetch_sub(bytes) == bytes) done_.ring();
  return true;
}

void Copiers::work() {
  auto wanted = [this] { return unclaimed_.load() > 0 || stopped_.load(); };
  for (Spinner spinner; !stopped_.load();) {
    // The next chunk of the same copy is usually moments away.
    if (!copy_one_slice() && !spinner.spin(300 * kMicro, wanted)) work_.sleep(kForever, wanted);
  }
}

void Copiers::stop() {
  std::lock_guard turn(turn_);
  stopped_.store(true);
  work_.ring();
  for (std::thread& thread : std::exchange(threads_, {})) thread.join();
}

}  // namespace ga
