#include "command.h"

#include <set>

#include "engine.h"

namespace ga {

const char* intern(const std::string& text) {
  // A forked child starts afresh, since the lock may have been held at the fork.
  struct Table {
    ForkMark origin;
    Mutex mutex;
    std::set<std::string> texts;
  };
  static std::atomic<Table*> current = new Table;
  if (current.load()->origin.inherited()) current.store(new Table);
  Table& table = *current.load();
  std::lock_guard lock(table.mutex);
  return table.texts.insert(text).first->c_str();
}

void Command::name_after_steps() {
  static constexpr const char* kNames[] = {"",     "",       "allocate", "copy",
                                           "fill", "upload", "download", "call",
                                           "free", "fence",  "fence",    "flush"};
  const Command& self = *this;
  std::size_t allocates = size() > 1 && self[0].kind == Step::kAllocate, main = 0;
  while (main < size() && !self[main].kernel) ++main;
  name_ = main < size() ? self[main].kernel->name : kNames[self[allocates].kind];
  other_steps_ = size() - 1 - allocates;
}

std::string Command::label() const {
  std::string name = name_;
  return other_steps_ ? name + " and " + std::to_string(other_steps_) + " more" : name;
}

void Command::reject(ErrorPtr failure) {
  note_queued(false);
  if (only.kind == Step::kFree && extras && !reached_device && !only.uses.empty()) {
    only.uses[0].block->heap->await_if_closed({extras->foreign.begin(), extras->foreign.end()});
  }
  only.uses.clear();
  only.kernel = {};
  only.staged = nullptr;
  if (auto counted = std::move(only.untracked)) --counted->untracked_steps;
  if (extras) {
    extras->landings.clear();
    extras->steps.clear();
    extras->sources.clear();
    extras->keeper.reset();
    if (extras->issued) extras->issued->settle(failure);
  }
  settle(std::move(failure));
}

void Command::note_queued(bool queued) {
  if (std::exchange(in_mailbox_, queued) == queued || (*this)[0].kind == Step::kFree) return;
  int change = queued ? 1 : -1;
  each_block([&](Block& block, bool writes) {
    block.mailbox_uses += change;
    if (writes) block.mailbox_writes += change;
  });
  if ((*this)[0].is_fence()) return;
  heap->mailbox_commands += change;
  if (untracked) heap->mailbox_untracked += change;
}

void Command::help() {
  sending_habit.note_wait();
  poll([] { return false; });
}

void Command::poll(const std::function<bool()>& stop) {
  if (auto engine = unwatched_in.lock()) engine->poll_for(*this, stop);
}

void Command::expedite() {
  if (auto engine = origin.inherited() ? nullptr : unwatched_in.lock()) engine->wake();
}

}  // namespace ga
