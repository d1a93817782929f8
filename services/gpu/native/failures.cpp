#include "failures.h"

namespace ga {
namespace {

constexpr std::size_t kMostPoisonedRanges = 256;

// Past the bound, the last range grows to cover the new one, and so what lies between them.
void add_range(std::vector<Range>& ranges, Range range) {
  if (std::ranges::any_of(ranges, [&](Range known) { return known.covers(range); })) return;
  if (ranges.size() < kMostPoisonedRanges) return ranges.push_back(range);
  ranges.back() = ranges.back().joined(range);
}

}  // namespace

bool is_clean(const Command& command, const Step& step) {
  if (command.outcome || step.failure || (step.kernel && step.kernel->module->poison.error)) {
    return false;
  }
  return std::ranges::none_of(step.uses, [](const Use& use) {
    return use.access != Use::kRemoteRead && use.block->poison.error;
  });
}

void check_poison(Command& command, const Step& step) {
  auto check = [&](Block& block, bool reads, Range range) {
    Poison& poison = block.poison;
    // Work on another part of the block may be issued out of turn, and fail first.
    if (!poison.error || command.outcome || poison.since > command.planned_at) return;
    bool missing = block.kind == Block::kOwned && !block.address.load(std::memory_order_relaxed);
    auto overlaps = [&](Range poisoned) { return range == Range{} || range.overlaps(poisoned); };
    if (!missing && !(reads && std::ranges::any_of(poison.ranges, overlaps))) return;
    // One cause is reported to one thread once. Anyone else, or anyone later, gets it afresh.
    if (poison.reported_to != command.sender || poison.error->observed.load()) {
      poison.error = make_error(poison.error->type, poison.error->arguments);
      poison.reported_to = command.sender;
    }
    command.outcome = poison.error;
  };
  if (step.kind == Step::kFree) return;
  if (step.failure) command.outcome = make_error(step.failure->type, step.failure->arguments);
  if (step.kernel) check(*step.kernel->module, true, {});
  for (const Use& use : step.uses) {
    if (use.access == Use::kRemoteRead) continue;
    check(*use.block, use.access != Use::kOverwrite, use.in_region ? use.range : Range{});
  }
}

void add_poison(const Command& command, const Step& step) {
  for (const Use& use : step.uses) {
    bool spared = use.block->spared.load() && step.kind != Step::kAllocate;
    if (!use.writes() || spared || step.kind == Step::kFree) continue;
    Poison& poison = use.block->poison;
    // Writing one variable must be able to clear a module's poison.
    bool of_variable = use.block->kind == Block::kModule && step.kernel;
    Range range = of_variable ? Range{use.offset, use.offset} : use.range;
    add_range(poison.ranges, range);
    poison.since = poison.error ? std::min(poison.since, command.planned_at) : command.planned_at;
    poison.error = command.outcome;
    poison.reported_to = command.sender;
  }
}

void clear_poison(const Step& step) {
  for (const Use& use : step.uses) {
    Block& block = *use.block;
    if (use.access != Use::kOverwrite || !block.poison.error || step.kind == Step::kAllocate)
      continue;
    if (block.kind == Block::kModule || use.in_region) {
      Range written{use.offset, use.offset + step.count};
      std::erase_if(block.poison.ranges, [&](Range range) { return written.covers(range); });
    }
    bool clears = block.poison.ranges.empty();
    if (block.kind != Block::kModule)
      clears |= step.kind == Step::kLoop || step.count == block.bytes;
    if (clears) block.poison = {};
  }
}

void UnobservedFailures::drop_observed() {
  std::erase_if(entries_, [](Entry& entry) { return entry.failure->observed.load(); });
}

void UnobservedFailures::add(const Command& command) {
  std::lock_guard lock(mutex_);
  drop_observed();
  if (std::ranges::count(entries_, command.outcome, &Entry::failure)) return;
  if (entries_.size() == kMostKept) {
    entries_.pop_front();
    ++forgotten_;
  }
  auto place = std::ranges::upper_bound(entries_, command.planned_at, {}, &Entry::when);
  entries_.insert(place, {command.sender, command.planned_at, command.outcome});
}

std::vector<UnobservedFailures::Entry> UnobservedFailures::list() {
  std::lock_guard lock(mutex_);
  drop_observed();
  return {entries_.begin(), entries_.end()};
}

ErrorPtr UnobservedFailures::first_of(std::uint64_t sender, Nanos since) {
  std::lock_guard lock(mutex_);
  for (Entry& entry : entries_) {
    bool unseen = !entry.failure->observed.load();
    if (unseen && entry.sender == sender && entry.when >= since) return entry.failure;
  }
  return nullptr;
}

}  // namespace ga
