#include "crash_report.h"

#include <unistd.h>

#include <charconv>
#include <mutex>
#include <string_view>

namespace ga::host {
namespace {

struct sigaction earlier_handlers[NSIG];

void write_error(std::string_view text) {
  [[maybe_unused]] const auto written = write(STDERR_FILENO, text.data(), text.size());
}

void describe_crash(int signal, const RunningBlock& running) {
  write_error("gpuactors: the host kernel ");
  write_error(running.kernel);
  write_error(" crashed in block [");
  for (int axis = 0; axis < 3; ++axis) {
    char digits[16];
    write_error({digits, std::to_chars(digits, std::end(digits), running.block.index[axis]).ptr});
    write_error(axis < 2 ? "," : "]: ");
  }
  write_error(signal == SIGFPE   ? "an integer division by zero.\n"
              : signal == SIGILL ? "a bad instruction, perhaps in a function with no return.\n"
                                 : "a bad address.\n");
}

void on_crash(int signal, siginfo_t* info, void* context) {
  if (const RunningBlock* running = RunningBlock::current) {
    RunningBlock::current = nullptr;  // The earlier handler may raise the signal again.
    describe_crash(signal, *running);
  }
  const struct sigaction& next = earlier_handlers[signal];
  if (next.sa_handler == SIG_DFL || next.sa_handler == SIG_IGN) {
    sigaction(signal, &next, nullptr);
    raise(signal);
  } else if (next.sa_flags & SA_SIGINFO) {
    next.sa_sigaction(signal, info, context);
  } else {
    next.sa_handler(signal);
  }
}

}  // namespace

void install_crash_report() {
  static std::once_flag once;
  std::call_once(once, [] {
    struct sigaction ours{};
    ours.sa_sigaction = on_crash;
    ours.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
    for (const int signal : kCrashSignals) sigaction(signal, &ours, &earlier_handlers[signal]);
  });
}

}  // namespace ga::host
