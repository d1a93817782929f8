#include "command.h"

#include <set>

#include "engine.h"

namespace ga {
namespace {

// One thread makes commands and another frees them, which malloc answers with a contended lock.
// So freed ones travel back in bundles, and each thread holds at most one.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool kRecycles = false;
#else
constexpr bool kRecycles = true;
#endif
constexpr int kBundleSize = 64;
constexpr int kMostBundles = 96;  // A full mailbox, and what is in flight.

struct Bundle {
  void* spares[kBundleSize];
  int count = 0;
};

// Only ever tried, never waited for: it may have been held at a fork.
struct alignas(kCacheLine) {
  std::atomic_flag busy;
  int count = 0;
  Bundle bundles[kMostBundles];
} depot;

struct OwnBundle : Bundle {
  ~OwnBundle() {
    discard();
    retired = true;
  }
  void discard() {
    while (count) ::operator delete(spares[--count]);
  }
  // Swaps an empty bundle for a full one, or hands a full one in.
  void trade() {
    if (depot.busy.test_and_set(std::memory_order_acquire)) return;
    if (count == 0 && depot.count > 0) {
      static_cast<Bundle&>(*this) = depot.bundles[--depot.count];
    } else if (count > 0 && depot.count < kMostBundles) {
      depot.bundles[depot.count++] = *this;
      count = 0;
    }
    depot.busy.clear(std::memory_order_release);
  }

  static inline thread_local bool retired = !kRecycles;
};

thread_local OwnBundle own_bundle;

}  // namespace

void* Command::operator new(std::size_t size) {
  if (OwnBundle::retired) return ::operator new(size);
  OwnBundle& bundle = own_bundle;
  if (bundle.count == 0) bundle.trade();
  if (bundle.count == 0) return ::operator new(size);
  void* spare = bundle.spares[--bundle.count];
  for (std::size_t line = 0; bundle.count && line < sizeof(Command); line += kCacheLine) {
    __builtin_prefetch(static_cast<char*>(bundle.spares[bundle.count - 1]) + line, 1);
  }
  return spare;
}

void Command::operator delete(void* memory) {
  if (OwnBundle::retired) return ::operator delete(memory);
  OwnBundle& bundle = own_bundle;
  if (bundle.count == kBundleSize) bundle.trade();
  if (bundle.count == kBundleSize) bundle.discard();
  bundle.spares[bundle.count++] = memory;
}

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
    extras->stream_owner.reset();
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
  if (auto engine = unwatched_in.lock()) engine->poll_for(*this);
}

void Command::expedite() {
  if (auto engine = origin.inherited() ? nullptr : unwatched_in.lock()) engine->wake();
}

void SendingHabit::note_send(const Command& command) {
  commands += !command[0].is_fence();
  launches += bool(command[0].kernel);
}

void SendingHabit::note_wait() {
  if (launches) waits_for_each_launch = commands == 1;
  commands = launches = 0;
}

}  // namespace ga
