// Debug mode: guard bytes around each allocation, and a check of them around each launch.
//
// The engine waits for every launch, so only one runs at a time, and whatever changed a guard
// between its filling and its reading is that launch.
#pragma once

#include <functional>

#include "command.h"

namespace ga {

// Under the engine's issue lock, with the backend entered.
class GuardChecker {
 public:
  explicit GuardChecker(std::shared_ptr<Heap> heap) : heap_(std::move(heap)) {}
  GuardChecker(const GuardChecker&) = delete;
  ~GuardChecker();

  // Fills the guards of the buffers that a launch is about to get.
  Status fill(const Step&, Stream);
  // Waits for the launch, unless `gives_up` says not to. Sets `damage` if it wrote to a guard.
  Status check(const Step&, Stream, const std::function<bool()>& gives_up, ErrorPtr* damage);

 private:
  Status await(Stream, const std::function<bool()>& gives_up);

  const std::shared_ptr<Heap> heap_;
  void* pinned_ = nullptr;  // Room for one block's guards.
};

}  // namespace ga
