#include "guards.h"

#include <thread>

namespace ga {
namespace guards {

// Far from zero as integers and so near it as floats that adding almost anything changes them.
constexpr auto kPatterns = [] {
  std::array<std::byte, 32> all;
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = std::byte(0xA5 - i);
  return all;
}();

// Those of a block's two guards. They differ from the launch's others, or a kernel that copied one
// element too many would leave no trace.
const std::byte* patterns_of(const Step& step, const Use& use) {
  auto is_same = [&](const Use& other) { return other.block.get() == use.block.get(); };
  return &kPatterns[2 * (std::ranges::find_if(step.uses, is_same) - step.uses.begin()) %
                    kPatterns.size()];
}

bool is_guarded(const Use& use) { return use.parameter >= 0 && use.block->kind == Block::kOwned; }

// Of a block: the start and size of the guard before it, and of the one after it.
std::array<std::pair<Address, std::size_t>, 2> around(const Block& block) {
  auto [before, after] = block.heap->guards_for(block.bytes);
  Address start = block.address.load();
  return {{{start - before, before}, {start + block.bytes, after}}};
}

ErrorPtr describe(const Step& step, const Use& use, const std::string& where) {
  const auto& offsets = step.kernel->offsets;
  std::size_t index =
      std::ranges::upper_bound(offsets, std::uint32_t(use.parameter)) - offsets.begin() - 1;
  return make_error("LaunchError",
                    {step.origin->parameters[index] + " was written " + where + " its buffer of " +
                         std::to_string(use.block->bytes) + " bytes, by the launch at " +
                         step.origin->line + ". Check the kernel's bounds and the launch's sizes.",
                     "E1026"});
}

}  // namespace guards

GuardChecker::~GuardChecker() {
  if (pinned_) heap_->release_pinned(pinned_);
}

Status GuardChecker::fill(const Step& step, Stream stream) {
  Backend& backend = *heap_->backend;
  Status status = pinned_ ? kOk : backend.allocate_pinned(2 * Heap::kGuardBytes, &pinned_);
  for (const Use& use : step.uses) {
    if (!guards::is_guarded(use)) continue;
    const std::byte* pattern = guards::patterns_of(step, use);
    for (auto [start, bytes] : guards::around(*use.block)) {
      if (status == kOk && bytes) status = backend.fill(stream, start, pattern, 1, bytes);
      ++pattern;
    }
  }
  return status;
}

Status GuardChecker::check(const Step& step, Stream stream, const std::function<bool()>& gives_up,
                           ErrorPtr* damage) {
  Status status = await(stream, gives_up);
  // The parameters that may be written go first, in case a buffer is passed as a const one too.
  for (bool writes : {true, false}) {
    for (const Use& use : step.uses) {
      if (status != kOk || !guards::is_guarded(use) || use.writes() != writes) continue;
      auto [first, second] = guards::around(*use.block);
      std::span before(static_cast<std::byte*>(pinned_), first.second);
      std::span after(before.data() + before.size(), second.second);
      for (auto [copy, from] : {std::pair(before, first.first), std::pair(after, second.first)}) {
        if (status != kOk || copy.empty()) continue;
        status =
            heap_->backend->copy(stream, reinterpret_cast<Address>(copy.data()), from, copy.size());
      }
      if (status == kOk) status = await(stream, gives_up);
      if (status != kOk) break;
      auto is_not = [](std::byte pattern) { return [=](std::byte b) { return b != pattern; }; };
      const std::byte* patterns = guards::patterns_of(step, use);
      if (auto at = std::ranges::find_if(after, is_not(patterns[1])); at != after.end()) {
        std::string offset = std::to_string(use.block->bytes + (at - after.begin()));
        *damage = guards::describe(step, use, "at byte " + offset + ", past the end of");
      } else if (at = std::ranges::find_if(before, is_not(patterns[0])); at != before.end()) {
        std::string offset = std::to_string(at - before.end());
        *damage = guards::describe(step, use, "at byte " + offset + ", before the start of");
      }
      if (*damage) return kOk;
    }
  }
  return status;
}

Status GuardChecker::await(Stream stream, const std::function<bool()>& gives_up) {
  Backend& backend = *heap_->backend;
  Event event;
  if (Status status = backend.create_event(false, &event)) return status;
  Status status = backend.record(event, stream);
  for (Nanos start = now(); status == kOk && (status = backend.query(event)) == kNotReady;) {
    if (gives_up()) break;
    std::this_thread::sleep_for(std::chrono::nanoseconds(std::min((now() - start) / 8, kMilli)));
    status = kOk;
  }
  backend.destroy_event(event);
  return status;
}

}  // namespace ga
