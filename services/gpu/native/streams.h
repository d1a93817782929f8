// The streams and the order between them. All of it is under the engine's issue lock.
//
// Invariant: before a step runs, its stream has waited for the last write of everything it uses,
// and for every read since of what it writes. So results are those of one step at a time.
#pragma once

#include "completions.h"

namespace ga {

class Streams {
 public:
  static constexpr int kMostForLaunches = 8;
  static constexpr int kService = 8;     // Shared with other libraries, by GpuService.
  static constexpr int kUploads = 9;     // Two, so that the bus and the CPU overlap.
  static constexpr int kDownloads = 11;  // Likewise.
  static constexpr int kClock = 13;      // Always idle, so an event on it tells the time.

  Streams(Backend& backend, CompletionTracker& completions, std::shared_ptr<Heap> heap);
  ~Streams() { shared_->forget(); }

  // Creates the stream on first use.
  Status open(int stream);
  Stream operator[](int stream) const { return lanes_[stream].handle; }
  void destroy();

  // Makes the stream wait for whatever the step conflicts with, and counts the step as its latest.
  Status order(int stream, const Step&);
  // Makes `stream` wait for all that is on `other` now, whoever put it there.
  Status join(int stream, int other);
  // Makes one stream wait for another, where one of them belongs to another library.
  Status bridge(Stream waiter, Stream other);

  // The command ends at the stream's next marker.
  void adopt(Ref<Command>);
  void mark(int stream);
  void mark_all();
  // The last step on each stream: of one sender's commands, or with 0 of anyone's.
  void latest(std::uint64_t sender, std::uint64_t* steps);

  // For the test that the random-program test can fail.
  bool skips_waits = false;

 private:
  struct Lane {
    Stream handle = nullptr;
    std::uint64_t issued = 0, marked = 0;
    std::uint64_t awaited[kMaxStreams] = {};
    std::vector<Ref<Command>> unmarked;
  };

  Status await(int stream, Stamp);

  Backend& backend_;
  CompletionTracker& completions_;
  Lane lanes_[kMaxStreams];
  Stamp barrier_;  // The last untracked step.
  // Stands for all memory that other libraries can name, since their arrays may alias.
  Block* const shared_;
  const Ref<Block> shared_hold_;
};

}  // namespace ga
