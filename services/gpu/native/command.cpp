#include "command.h"

namespace ga {
namespace {

// One thread makes commands and another frees them, which malloc answers with a contended lock.
// Freed ones go on a shared stack, which a sender empties whole into a list of its own.
struct Spare {
  Spare* next;
};

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr int kMostSpares = 0;
#else
constexpr int kMostSpares = 8192;
#endif

struct alignas(kCacheLine) {
  std::atomic<Spare*> top{nullptr};
  std::atomic<int> count{0};
} spares;

struct OwnSpares {
  ~OwnSpares() {
    while (top) ::operator delete(std::exchange(top, top->next));
  }
  Spare* top = nullptr;
};

}  // namespace

void* Command::operator new(std::size_t size) {
  thread_local OwnSpares own;
  // Taking a few at a time would bring back the contention; and a thread that sends little should
  // not sit on many.
  thread_local unsigned made = 0;
  if (!own.top && ++made > 256 && spares.count.load(std::memory_order_relaxed) >= 32) {
    spares.count.store(0, std::memory_order_relaxed);
    own.top = spares.top.exchange(nullptr, std::memory_order_acquire);
  }
  if (!own.top) return ::operator new(size);
  Spare* spare = std::exchange(own.top, own.top->next);
  for (std::size_t line = 0; own.top && line < sizeof(Command); line += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<char*>(own.top) + line, 1);
  }
  return spare;
}

void Command::operator delete(void* memory) {
  if (spares.count.load(std::memory_order_relaxed) >= kMostSpares) return ::operator delete(memory);
  spares.count.fetch_add(1, std::memory_order_relaxed);
  auto* spare = new (memory) Spare{spares.top.load(std::memory_order_relaxed)};
  while (!spares.top.compare_exchange_weak(spare->next, spare, std::memory_order_release,
                                           std::memory_order_relaxed)) {
  }
}

void Command::reject(FailurePtr failure) {
  only.uses.reset();
  only.code = {};
  if (extras) {
    extras->landings.clear();
    extras->steps.clear();
    if (extras->issued) extras->issued->settle(failure);
  }
  settle(std::move(failure));
}

}  // namespace ga
