// Memory for objects that one thread makes and another frees, which malloc answers with a contended
// lock. Freed ones travel back in bundles, and each thread holds at most one.
#pragma once

#include <new>

#include "actors/native/sync.h"

namespace ga {

// A base that gives T its `new` and `delete`.
template <class T>
class Recycled {
 public:
  static void* operator new(std::size_t) {
    if (OwnBundle::retired) return from_system();
    OwnBundle& bundle = own_bundle();
    if (bundle.count == 0) bundle.trade();
    if (bundle.count == 0) return from_system();
    void* spare = bundle.spares[--bundle.count];
    for (std::size_t line = 0; bundle.count && line < sizeof(T); line += kCacheLine) {
      prefetch_to_write(static_cast<char*>(bundle.spares[bundle.count - 1]) + line);
    }
    return spare;
  }

  static void operator delete(void* memory) {
    if (OwnBundle::retired) return to_system(memory);
    OwnBundle& bundle = own_bundle();
    if (bundle.count == kBundleSize) bundle.trade();
    if (bundle.count == kBundleSize) bundle.discard();
    bundle.spares[bundle.count++] = memory;
  }

 private:
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  static constexpr bool kRecycles = false;
#else
  static constexpr bool kRecycles = true;
#endif
  static constexpr int kBundleSize = 64;
  static constexpr int kMostBundles = 96;  // A full mailbox, and what is in flight.

  struct Bundle {
    void* spares[kBundleSize];
    int count;
  };

  // Only ever tried, never waited for: it may have been held at a fork.
  struct alignas(kCacheLine) Depot {
    std::atomic_flag busy;
    int count;
    Bundle bundles[kMostBundles];
  };

  struct OwnBundle : Bundle {
    ~OwnBundle() {
      discard();
      retired = true;
    }
    void discard() {
      while (this->count) to_system(this->spares[--this->count]);
    }
    // Swaps an empty bundle for a full one, or hands a full one in.
    void trade() {
      static Depot depot;
      if (depot.busy.test_and_set(std::memory_order_acquire)) return;
      if (this->count == 0 && depot.count > 0) {
        static_cast<Bundle&>(*this) = depot.bundles[--depot.count];
      } else if (this->count > 0 && depot.count < kMostBundles) {
        depot.bundles[depot.count++] = *this;
        this->count = 0;
      }
      depot.busy.clear(std::memory_order_release);
    }

    static inline thread_local bool retired = !kRecycles;
  };

  static OwnBundle& own_bundle() {
    thread_local OwnBundle bundle{};
    return bundle;
  }
  static void* from_system() { return ::operator new(sizeof(T), std::align_val_t(alignof(T))); }
  static void to_system(void* memory) { ::operator delete(memory, std::align_val_t(alignof(T))); }
};

}  // namespace ga
