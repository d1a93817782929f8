// The native messages. A sender builds one with the GIL; from then on it is touched by one thread
// at a time, without it: the issuer, then whoever finds it finished.
#pragma once

#include <list>

#include "actors/native/mailbox.h"
#include "staging.h"

namespace ga {

// A vector that is sized once, and needs no allocation for an ordinary kernel.
template <class T, std::size_t N>
class Small {
 public:
  void reset(std::size_t size = 0) {
    if (!spill_) std::fill_n(local_, size_, T{});
    spill_ = size > N ? std::make_unique<T[]>(size) : nullptr;
    size_ = size;
  }
  std::size_t size() const { return size_; }
  T* begin() { return spill_ ? spill_.get() : local_; }
  T* end() { return begin() + size_; }
  const T* begin() const { return spill_ ? spill_.get() : local_; }
  const T* end() const { return begin() + size_; }
  T& operator[](std::size_t i) { return begin()[i]; }
  const T& operator[](std::size_t i) const { return begin()[i]; }

 private:
  std::unique_ptr<T[]> spill_;
  std::size_t size_ = 0;
  T local_[N] = {};
};

// A copy of the text that lasts as long as the process. Equal texts share one.
const char* intern(const std::string&);

// A loaded kernel. It holds its module, so the code stays while any launch of it does.
struct LoadedKernel {
  void retain() { refs.fetch_add(1, std::memory_order_relaxed); }
  void release() {
    if (refs.fetch_sub(1, std::memory_order_acq_rel) == 1) delete this;
  }

  const char* name = "";  // From `intern`.
  void* function = nullptr;
  std::vector<std::uint32_t> offsets;
  Ref<Block> module;
  bool writes_module = false;
  alignas(kCacheLine) std::atomic<std::uint32_t> refs{1};
};

struct Use {
  enum Access : std::uint8_t { kRead, kUpdate, kOverwrite };
  Address address() const { return block->address.load(std::memory_order_relaxed) + offset; }

  Ref<Block> block;
  std::uint64_t offset = 0;
  std::int32_t parameter = -1;  // Where in a launch's arguments its address goes.
  Access access = kRead;
};

// One thing for the device to do. Immutable once sent, so lazy operations share them.
struct Step {
  enum Kind : std::uint8_t {
    kLaunch,  // code, geometry, params
    kLoop,    // The same, and count. The last two uses are the flag and the report,
    // or the report twice if there is no flag.
    kAllocate,  // uses[0]
    kCopy,      // count bytes to uses[0] from uses[1]
    kFill,      // count bytes of uses[0], with params as the pattern
    kUpload,    // count bytes to uses[0] from host
    kDownload,  // count bytes from uses[0] to host
    kTouch,     // Nothing, in order with its uses
    kFree,      // Nothing, after all launches that may have reached uses[0] unseen
    kFence      // Ends when all earlier work has; with a count, all of its own sender's
  };

  ~Step() {
    if (untracked) --untracked->untracked_steps;
  }

  Kind kind = kLaunch;
  std::shared_ptr<Heap> untracked;  // Set if it may touch any of that memory.
  Geometry geometry;
  Ref<LoadedKernel> code;
  Small<Use, 4> uses;
  Small<std::byte, 56> params;
  std::size_t count = 0;
  std::byte* host = nullptr;
  ErrorPtr failure;     // If set, the step fails with it: its input, on another device, did.
  Arena::Piece staged;  // An upload's copy of `host`.
};

// A timed event whose time on the host's clock is known.
struct Epoch {
  Event event;
  Nanos time;
};

class Command final : public Message {
 public:
  // What a plain launch does without.
  struct Extras {
    struct Landing {
      Arena::Piece from;
      const Step* download;
    };
    std::vector<std::shared_ptr<const Step>> steps;
    std::vector<Stream> foreign;  // Other libraries' streams, to come after and to hold back.
    Ref<CallState> issued;
    bool replayed = false;  // The same steps will come again.
    bool timed = false;
    std::vector<Landing> landings;
    std::list<Chunk> chunks;
    std::uint64_t fence[kMaxStreams] = {};
    Event start = nullptr, end = nullptr;
    std::shared_ptr<Epoch> epoch;  // Only while tracing.
    Nanos issued_at = 0;
    double seconds = 0;
  };

  Command() : Message(true) {}

  static void* operator new(std::size_t);
  static void operator delete(void*);

  Extras& extended() { return extras ? *extras : *(extras = std::make_unique<Extras>()); }
  std::size_t size() const { return extras && !extras->steps.empty() ? extras->steps.size() : 1; }
  const Step& operator[](std::size_t i) const {
    return extras && !extras->steps.empty() ? *extras->steps[i] : only;
  }

  // Takes its name from its steps, which do not outlive its end. By the sender.
  void name_after_steps();
  std::string label() const override;
  // Lets go of memory first, so that whoever wakes finds it released.
  void reject(ErrorPtr failure) override;

  const std::uint64_t sender = thread_serial();
  Nanos sent_at = 0;  // Only while tracing.
  std::int8_t stream = -1;
  std::uint64_t step = 0;   // Its last, in its stream's order.
  std::uint64_t order = 0;  // Among all of the engine's commands.
  ErrorPtr outcome;
  std::unique_ptr<Extras> extras;
  Step only;

 private:
  const char* name_ = "";
  std::uint32_t other_steps_ = 0;
};

}  // namespace ga
