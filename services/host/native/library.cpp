#include "library.h"

#include <cxxabi.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <stdexcept>
#include <system_error>

#include "crash_report.h"

namespace ga::host {
namespace {

// dlopen gives back the library it already has under a name, and descriptor numbers are reused.
// So each load spells its path differently, with a serial number written in "/" and "/.".
std::string unique_path(int descriptor) {
  static std::atomic<std::uint64_t> loads{0};
  std::string path = "/proc/self/fd";
  for (std::uint64_t serial = ++loads; serial != 0; serial >>= 1) path += serial & 1 ? "/." : "/";
  return path + "/" + std::to_string(descriptor);
}

void* open_from_memory(std::string_view code) {
  struct File {
    int descriptor = memfd_create("gpuactors-module", MFD_CLOEXEC);
    ~File() {
      if (descriptor >= 0) close(descriptor);
    }
  } file;
  if (file.descriptor < 0) throw std::system_error(errno, std::generic_category(), "memfd_create");
  while (!code.empty()) {
    const ssize_t written = write(file.descriptor, code.data(), code.size());
    if (written >= 0) {
      code.remove_prefix(written);
    } else if (errno != EINTR) {
      throw std::system_error(errno, std::generic_category(), "write");
    }
  }
  void* handle = dlopen(unique_path(file.descriptor).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle) throw std::runtime_error(dlerror());
  return handle;
}

}  // namespace

std::string demangle(const char* symbol) {
  // Without this check, a kernel called `f` would come back as the type `float`.
  if (!std::string_view(symbol).starts_with("_Z")) return symbol;
  char* text = abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr);
  std::string name = text ? text : symbol;
  std::free(text);
  return name;
}

Kernel::Kernel(const KernelEntry& entry) : entry(entry), name(demangle(entry.symbol)) {
  for (const unsigned* size = entry.parameter_sizes; *size; ++size) {
    parameter_sizes.push_back(*size);
  }
}

Library::Library(std::string_view code) : handle_(open_from_memory(code)) {
  install_crash_report();
  const auto* module = static_cast<const Module*>(dlsym(handle_, "ga_module_v1"));
  if (!module) {
    dlclose(handle_);
    throw std::runtime_error("it has no table of kernels");
  }
  for (const KernelEntry* k = module->kernels; k->symbol; ++k) kernels.emplace_back(*k);
  for (const VariableEntry* v = module->variables; v->symbol; ++v) variables.push_back(*v);
}

Library::~Library() { dlclose(handle_); }

}  // namespace ga::host
