#include "fibre.h"

#include <sys/mman.h>

#include <cstdint>

namespace ga::host {

#ifdef GA_X86_FIBRES

extern "C" void ga_enter_fibre();

// Kernels change neither the signal mask nor the floating-point mode, so the callee-saved
// registers are all there is to keep, with the stack limit that kernels read from %fs:0x70.
// glibc sets that word aside for -fsplit-stack.
asm(R"(
  .pushsection .text
  .p2align 4
  .globl ga_switch_context
  .hidden ga_switch_context
  .type ga_switch_context, @function
ga_switch_context:
  pushq %rbp
  pushq %rbx
  pushq %r12
  pushq %r13
  pushq %r14
  pushq %r15
  pushq %fs:0x70
  movq %rsp, (%rdi)
  movq (%rsi), %rsp
  popq %fs:0x70
  popq %r15
  popq %r14
  popq %r13
  popq %r12
  popq %rbx
  popq %rbp
  ret
  .size ga_switch_context, .-ga_switch_context

  .globl ga_enter_fibre
  .hidden ga_enter_fibre
  .type ga_enter_fibre, @function
ga_enter_fibre:
  movq %r12, %rdi
  callq *%rbx
  ud2
  .size ga_enter_fibre, .-ga_enter_fibre
  .popsection
)");

GA_ON_FIBRE void prepare(FibreContext& context, std::byte* stack, void (*body)(void*),
                         void* argument) {
  struct Frame {
    void* stack_limit;
    void *r15, *r14, *r13, *r12;
    void (*rbx)(void*);
    void* rbp;
    void (*resume)();
  };
  auto* frame = reinterpret_cast<Frame*>(stack + kStackBytes) - 1;
  frame->stack_limit = stack + kUncheckedBytes;
  frame->r12 = argument;
  frame->rbx = body;
  frame->rbp = nullptr;
  frame->resume = ga_enter_fibre;
  context.stack_pointer = frame;
}

#else

// makecontext passes only ints.
GA_ON_FIBRE static void enter_fibre(unsigned high, unsigned low) {
  auto* context = reinterpret_cast<FibreContext*>(std::uint64_t{high} << 32 | low);
  context->body(context->argument);
}

void prepare(FibreContext& context, std::byte* stack, void (*body)(void*), void* argument) {
  getcontext(&context.state);
  context.state.uc_stack.ss_sp = stack;
  context.state.uc_stack.ss_size = kStackBytes;
  context.state.uc_link = nullptr;
  context.body = body;
  context.argument = argument;
  const auto bits = reinterpret_cast<std::uint64_t>(&context);
  makecontext(&context.state, reinterpret_cast<void (*)()>(enter_fibre), 2,
              static_cast<unsigned>(bits >> 32), static_cast<unsigned>(bits));
}

extern "C" GA_ON_FIBRE void ga_switch_context(FibreContext* from, FibreContext* to) {
  swapcontext(&from->state, &to->state);
}

#endif

// A guard under every stack would use up the process's 65,530 mappings on a machine with many
// cores, so there is one under each slab.
constexpr unsigned kStacksPerSlab = 32;
constexpr std::size_t kGuardBytes = 64 * 1024;
constexpr std::size_t kSlabBytes = kGuardBytes + kStacksPerSlab * kStackBytes;

Stacks::~Stacks() {
  for (std::byte* slab : slabs_) munmap(slab, kSlabBytes);
}

std::byte* Stacks::at(unsigned index) {
  if (index / kStacksPerSlab == slabs_.size()) {
    void* slab = mmap(nullptr, kSlabBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
    if (slab == MAP_FAILED) return nullptr;
    madvise(slab, kSlabBytes, MADV_NOHUGEPAGE);
    mprotect(slab, kGuardBytes, PROT_NONE);
    slabs_.push_back(static_cast<std::byte*>(slab));
  }
  return slabs_[index / kStacksPerSlab] + kGuardBytes + index % kStacksPerSlab * kStackBytes;
}

}  // namespace ga::host
