// A compiled module, loaded into this process.
#pragma once

#include <atomic>
#include <deque>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "services/host/include/ga_host_abi.h"

namespace ga::host {

std::string demangle(const char* symbol);

// What `Launch::function` points to. Owned by its library.
struct Kernel {
  explicit Kernel(const KernelEntry& entry);

  const KernelEntry& entry;
  const std::string name;  // Demangled.
  std::vector<unsigned> parameter_sizes;
  // How long a block took last time, which decides whether to wake other cores.
  std::atomic<float> block_nanoseconds{std::numeric_limits<float>::infinity()};
};

// Each has globals of its own. Immutable once built.
class Library {
 public:
  explicit Library(std::string_view code);  // Throws std::runtime_error.
  Library(const Library&) = delete;
  ~Library();

  std::deque<Kernel> kernels;
  std::vector<VariableEntry> variables;

 private:
  void* handle_;
};

}  // namespace ga::host
