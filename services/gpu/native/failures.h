// What a failed command leaves behind: poison on the memory that it should have written, and a
// record until somebody has seen the failure.
#pragma once

#include "command.h"

namespace ga {

// These need the engine's issue lock.

// Whether no failure, its own or earlier, can concern the step.
bool is_clean(const Command&, const Step&);
// Sets the command's outcome if the step would read what a failure left unwritten.
void check_poison(Command&, const Step&);
// For a step that will not run, because of the command's outcome.
void add_poison(const Command&, const Step&);
// For a step that has been issued.
void clear_poison(const Step&);

// Any thread may use it.
class UnobservedFailures {
 public:
  struct Entry {
    std::uint64_t sender;
    Nanos when;  // When its command was planned.
    ErrorPtr failure;
  };

  void add(const Command&);
  std::vector<Entry> list();
  // The sender's first from that time on, or null.
  ErrorPtr first_of(std::uint64_t sender, Nanos since);
  std::size_t forgotten() const { return forgotten_.load(); }

 private:
  static constexpr std::size_t kMostKept = 1024;
  void drop_observed();

  Mutex mutex_;
  std::deque<Entry> entries_;
  std::atomic<std::size_t> forgotten_{0};
};

}  // namespace ga
