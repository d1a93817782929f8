#include "memory.h"

namespace ga {
namespace {

// Blocks are kept by size for reuse, which needs no driver call at all.
constexpr std::size_t kGranule = 256;
constexpr std::size_t kLargestCached = 64 << 20;
constexpr std::size_t kCacheBytes = 512 << 20;

std::size_t rounded(std::size_t bytes) {
  return (std::max<std::size_t>(bytes, 1) + kGranule - 1) / kGranule * kGranule;
}

}  // namespace

void Block::release() {
  if (holds_.fetch_sub(1, std::memory_order_acq_rel) != 1 || heap->origin.inherited()) return;
  if (kind == kOwned) heap->release(*this);
  if (keep_) heap->keep_until_close(keep_);
  forget();
}

Ref<Block> Block::try_hold() {
  std::uint32_t holds = holds_.load(std::memory_order_relaxed);
  while (holds > 0 && !freed.load()) {
    if (holds_.compare_exchange_weak(holds, holds + 1)) return Ref<Block>::adopt(this);
  }
  return {};
}

Ref<Block> Block::end_ownership() {
  if (freed.exchange(true) || heap->origin.inherited()) return {};
  if (kind == kOwned) heap->doom(*this);
  return Ref<Block>::adopt(this);
}

void Block::forget() {
  if (owners_.fetch_sub(1, std::memory_order_acq_rel) == 1) delete this;
}

Status Heap::allocate(Block& block) {
  std::size_t size = rounded(block.bytes);
  Address address = 0;
  {
    std::lock_guard lock(mutex_);
    if (auto found = cache_.find(size); found != cache_.end() && !found->second.empty()) {
      address = found->second.back();
      found->second.pop_back();
      cached_bytes_ -= size;
    }
  }
  if (!address) {
    if (has_litter()) sweep();
    Status status = backend->allocate(size, &address);
    if (status == kOutOfMemory) {
      empty_cache();
      status = backend->allocate(size, &address);
    }
    if (status != kOk) return status;
  }
  {
    std::lock_guard lock(mutex_);
    block.address.store(address);
    live_.insert(&block);
    live_bytes_ += block.bytes;
  }
  if (block.freed.load()) doom(block);
  return kOk;
}

void Heap::doom(Block& block) {
  std::lock_guard lock(mutex_);
  if (block.address.load() && !std::exchange(block.doomed_, true)) doomed_bytes_ += block.bytes;
}

void Heap::release(Block& block) {
  std::unique_lock lock(mutex_);
  if (block.doomed_) doomed_bytes_ -= block.bytes;
  if (!live_.erase(&block)) return;
  live_bytes_ -= block.bytes;
  std::size_t size = rounded(block.bytes);
  if (closed_) {
    lock.unlock();
    Entered entered(*backend);
    backend->free(block.address);
    return;
  }
  if (size > kLargestCached) {
    litter_.push_back(block.address);
  } else {
    if (cached_bytes_ + size > kCacheBytes) spill_cache();  // Or sizes long unused would fill it.
    cache_[size].push_back(block.address);
    cached_bytes_ += size;
  }
  if (litter_.empty() || frozen_) return;
  has_litter_.store(true);
  on_litter_();
}

void Heap::release_pinned(void* memory) {
  if (origin.inherited()) return;
  std::unique_lock lock(mutex_);
  if (closed_) {
    lock.unlock();
    Entered entered(*backend);
    backend->free_pinned(memory);
    return;
  }
  pinned_litter_.push_back(memory);
}

void Heap::spill_cache() {
  for (auto& [size, addresses] : std::exchange(cache_, {})) {
    litter_.insert(litter_.end(), addresses.begin(), addresses.end());
  }
  cached_bytes_ = 0;
}

void Heap::empty_cache() {
  {
    std::lock_guard lock(mutex_);
    spill_cache();
  }
  sweep();
}

void Heap::sweep() {
  // Held throughout, so that an allocator that sweeps knows the memory is back when this returns.
  std::lock_guard sweeping(sweeping_);
  std::vector<Address> litter;
  {
    std::lock_guard lock(mutex_);
    if (!frozen_) litter.swap(litter_);
    has_litter_.store(false);
  }
  for (Address address : litter) backend->free(address);
}

void Heap::sweep_pinned() {
  std::vector<void*> litter;
  {
    std::lock_guard lock(mutex_);
    if (!frozen_) litter.swap(pinned_litter_);
  }
  for (void* memory : litter) backend->free_pinned(memory);
}

void Heap::await_if_closed(std::span<const Stream> foreign) {
  if (origin.inherited()) return;
  if (std::lock_guard lock(mutex_); !closed_) return;
  Entered entered(*backend);
  for (Stream stream : foreign) backend->synchronize(stream);
}

void Heap::freeze() {
  std::lock_guard lock(mutex_);
  frozen_ = true;
}

void Heap::keep_until_close(PyObject* owned) {
  std::lock_guard lock(mutex_);
  if (frozen_) {
    kept_.push_back(owned);
  } else {
    Notifier::current->push({owned, false});
  }
}

void Heap::close() {
  {
    std::lock_guard lock(mutex_);
    closed_ = true;
    frozen_ = false;
    spill_cache();
    std::erase_if(live_, [this](Block* block) {
      if (block->exported.load()) return false;
      litter_.push_back(block->address);
      live_bytes_ -= block->bytes;
      return true;
    });
    for (PyObject* kept : std::exchange(kept_, {})) Notifier::current->push({kept, false});
  }
  sweep();
  sweep_pinned();
  backend->trim();
}

}  // namespace ga
