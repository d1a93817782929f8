// Stacks for the threads of a block, and the switch between them.
#pragma once

#include <cstddef>
#include <vector>

#if defined(__x86_64__) && !defined(GA_PORTABLE_FIBRES)
#define GA_X86_FIBRES 1
#else
#include <ucontext.h>
#endif

// For a function whose frame is on a fibre's stack during a switch. Sanitizers track one stack
// per thread, and such a frame may never return.
#if defined(__clang__)
#define GA_ON_FIBRE __attribute__((disable_sanitizer_instrumentation))
#else
#define GA_ON_FIBRE __attribute__((no_sanitize("address", "thread")))
#endif

namespace ga::host {

// The low end of a stack is kept for libc and the runtime, whose frames are not checked.
inline constexpr std::size_t kUncheckedBytes = 96 * 1024;
// That, CUDA's limit of 512 KiB of local memory, and room for what a GPU keeps in registers.
// Only touched pages cost memory. Odd counts of pages and of cache lines spread the stacks' tops
// over the TLB and the cache.
inline constexpr std::size_t kStackBytes = kUncheckedBytes + 137 * 4096 + 192;

struct FibreContext {
#ifdef GA_X86_FIBRES
  void* stack_pointer;
#else
  ucontext_t state;
  void (*body)(void*);
  void* argument;
#endif
};

// Makes `context` call `body`, which must not return, when it is first switched to.
void prepare(FibreContext& context, std::byte* stack, void (*body)(void*), void* argument);

extern "C" void ga_switch_context(FibreContext* from, FibreContext* to);

// Used by one thread at a time.
class Stacks {
 public:
  Stacks() = default;
  Stacks(const Stacks&) = delete;
  ~Stacks();

  // The low end of a stack, or null if there is no memory. Ask for them in order.
  std::byte* at(unsigned index);

 private:
  std::vector<std::byte*> slabs_;
};

}  // namespace ga::host
