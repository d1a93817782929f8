// Device memory. Invariant: a block's memory is released when its last hold goes, and everything
// queued or on the device holds what it uses; so released memory is idle, and any stream may have
// it at once.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "actors/native/call_state.h"
#include "services/backend/backend.h"

namespace ga {

inline constexpr int kMaxStreams = 14;

// Makes a backend current for a scope.
class Entered {
 public:
  explicit Entered(Backend& backend) : backend_(backend), status(backend.enter()) {}
  Entered(const Entered&) = delete;
  ~Entered() {
    if (status == kOk) backend_.leave();
  }

 private:
  Backend& backend_;

 public:
  const Status status;
};

// A place in one stream's order. Step 0 is always done.
struct Stamp {
  int stream = 0;
  std::uint64_t step = 0;
};

class Heap;

// The unit of ordering: an allocation, a module's globals, or another library's array.
class Block {
 public:
  enum Kind { kOwned, kModule, kForeign };

  // Starts with one hold, which is the lease's. Owns `keep` until the last hold goes.
  Block(std::shared_ptr<Heap> heap, Kind kind, std::size_t bytes, PyObject* keep)
      : heap(std::move(heap)), kind(kind), bytes(bytes), ready(kind != kOwned), keep_(keep) {}

  void retain() { holds_.fetch_add(1, std::memory_order_relaxed); }
  void release();
  // A new hold, or null if the user has freed it.
  Ref<Block> try_hold();
  // The lease's own hold, the first time.
  Ref<Block> end_ownership();
  // By the lease, when it no longer looks at the block.
  void forget();
  // Whether another library can reach it.
  bool is_shared() const { return kind == kForeign || exported.load(); }

  const std::shared_ptr<Heap> heap;
  const Kind kind;
  const std::size_t bytes;
  std::atomic<Address> address{0};  // Views add their offset. Stays 0 unless owned.
  std::atomic<bool> ready;          // Its allocation has been issued, or has failed.
  std::atomic<bool> freed{false};
  std::atomic<bool> exported{false};
  std::atomic<bool> spared{kind == kForeign};  // Its owner could never clear a poison.

  // Under the engine's issue lock. Apart, so that senders do not fight the runner for the line.
  alignas(kCacheLine) Stamp written;
  std::uint32_t readers = 0;  // A bit for each stream that has read it since.
  ErrorPtr poison;
  std::uint64_t poisoner = 0;                        // The thread that `poison` is reported to.
  std::uint64_t poisoned_from = 0, poisoned_to = 0;  // Of a module: which variables.
  std::uint64_t read[kMaxStreams] = {};

 private:
  friend class Heap;
  alignas(kCacheLine) std::atomic<std::uint32_t> holds_{1};
  std::atomic<int> owners_{2};  // Of this object: the lease, and the holds together.
  PyObject* keep_;
  bool doomed_ = false;  // Under the heap's lock.
};

// One device's allocations. Releasing is safe from any thread and from a finaliser: while the
// device is open it makes no driver call, and leaves that to sweep().
class Heap {
 public:
  Heap(std::shared_ptr<Backend> backend, std::function<void()> on_litter)
      : backend(std::move(backend)), on_litter_(std::move(on_litter)) {}

  // These need the backend entered.
  Status allocate(Block&);
  void sweep();
  void empty_cache();
  void sweep_pinned();  // This may wait for the whole device, so it is done only on request.
  void close();         // Frees all but what other libraries still have.

  void doom(Block&);  // Only unfinished work holds it now.
  void release(Block&);
  void release_pinned(void*);
  // Once it is closed, no engine is left to keep lent memory for the streams that may still use it.
  void await_if_closed(std::span<const Stream> foreign);

  // Work that was failed may still be running: from now on, free nothing until close().
  void freeze();
  void keep_until_close(PyObject* owned);

  std::size_t live_bytes() const { return live_bytes_.load(); }
  std::size_t doomed_bytes() const { return doomed_bytes_.load(); }
  bool has_litter() const { return has_litter_.load(); }

  const std::shared_ptr<Backend> backend;
  const ForkMark origin{};
  // How many steps there are whose pointers the engine cannot follow.
  std::atomic<std::size_t> untracked_steps{0};

 private:
  void spill_cache();

  const std::function<void()> on_litter_;
  Mutex mutex_;
  std::unordered_set<Block*> live_;
  std::unordered_map<std::size_t, std::vector<Address>> cache_;
  std::size_t cached_bytes_ = 0;
  std::vector<Address> litter_;
  std::vector<void*> pinned_litter_;
  std::vector<PyObject*> kept_;
  bool frozen_ = false;
  bool closed_ = false;
  std::mutex sweeping_;
  std::atomic<bool> has_litter_{false};
  std::atomic<std::size_t> live_bytes_{0};
  std::atomic<std::size_t> doomed_bytes_{0};
};

}  // namespace ga
