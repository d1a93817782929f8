// Prints which kernel a thread was running when it crashed the process.
#pragma once

#include "actors/native/threads.h"
#include "services/host/include/ga_host_abi.h"

namespace ga::host {

// Once for the process. Each signal then goes on to the handler that it had before.
void install_crash_report();

// Marks this thread as running a block, for as long as it lives.
struct RunningBlock {
  RunningBlock(const char* kernel, const Block& block) : kernel(kernel), block(block) {
    current = this;
  }
  ~RunningBlock() { current = nullptr; }

  const char* const kernel;
  const Block& block;
  // The default model may allocate on a thread's first access, which a signal handler must not.
  [[gnu::tls_model("initial-exec")]] static inline thread_local const RunningBlock* current;
};

}  // namespace ga::host
