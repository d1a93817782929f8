// Work that is on the device, and the thread that sees it end.
//
// An event costs as much as a launch, so one marker may stand for many commands. Invariant: a
// command is settled only after a marker behind it on its stream has completed, or the device has
// been lost; and in the order of issue, among those found finished together.
#pragma once

#include "command.h"

namespace ga {

// One command of a trace. Times are on the host's clock.
struct Traced {
  std::string name;
  std::uint64_t sender;
  int stream;
  Nanos sent, issued, start, end;
};

class CompletionTracker {
 public:
  CompletionTracker(std::shared_ptr<Backend>, Ref<CallState> fault_call, std::string device);
  void start(std::shared_ptr<Heap>);
  void stop();

  // By the issuer, with the backend entered.
  Status take_event(bool timed, Event* out);
  void recycle(Event, bool timed);
  // A null `event` stands for work that has already ended, or is about to be lost.
  void add(int stream, Event event, std::uint64_t step, std::vector<Ref<Command>>& commands);
  void add_fence(Ref<Command>);
  // The event of the first marker at or after the stamp, and its step; null if there is none.
  std::pair<Event, std::uint64_t> marker_after(Stamp);
  // The step of the sender's last unfinished command on the stream, or 0.
  std::uint64_t last_step_of(std::uint64_t sender, int stream);
  // True only if all of the sender's commands that were ever here have been settled.
  bool is_clear_of(std::uint64_t sender);
  void destroy_events();

  // While the runner attends, it looks for finished work itself, and the thread stays out of the
  // driver's locks.
  void attend(bool attending);
  // Settles what has finished, and says whether anything had. Any thread, backend entered.
  bool reap();
  // Returns when `ready`, which must become true through progress; or early.
  template <class Ready>
  void await(Nanos longest, Ready ready) {
    progress_.sleep(longest, ready);
  }

  // Ends all work, now and to come, with a device fault. Under the issue lock.
  void fault(Status);
  // The same, taking that lock.
  void notice(Status fault);
  // The same with any failure.
  void lose(ErrorPtr);
  ErrorPtr loss();
  bool lost() const { return lost_.load(); }

  bool finished(Stamp s) const { return lanes_[s.stream].finished.load() >= s.step; }
  std::size_t commands() const { return commands_.load(); }
  bool idle() const { return markers_.load() == 0 && commands_.load() == 0; }
  bool is_told() const { return told_; }
  std::function<void()> waker() const;

  // The engine's issue lock. Work that is being issued is not here yet, and may be what faulted.
  alignas(kCacheLine) std::mutex issuing;

  void trace(std::size_t limit);
  // The records so far, and how many more did not fit.
  std::pair<std::vector<Traced>, std::size_t> take_trace();

 private:
  struct Marker {
    Event event;
    std::uint64_t step;
  };
  struct Lane {
    std::deque<Marker> markers;
    std::deque<Ref<Command>> commands;
    std::atomic<std::uint64_t> finished{0};
    std::atomic<bool> busy{false};
  };
  // Shared with the backend and the heap, which may outlive this.
  struct Signals {
    Wakeup bell;
    std::atomic<bool> news{false}, attended{false};
  };

  void watch();
  Status collect(std::uint64_t* reached, std::size_t* markers);
  void finish(Command&);
  void finish_fences();
  void measure(Command&);
  std::vector<Ref<Command>> take_all();
  void wreck(ErrorPtr, std::vector<Ref<Command>>);

  const std::shared_ptr<Backend> backend_;
  const Ref<CallState> fault_call_;
  const std::string device_;
  const std::shared_ptr<Signals> signals_ = std::make_shared<Signals>();
  std::shared_ptr<Heap> heap_;
  bool told_ = false;      // Whether the backend says when to look.
  Event probe_ = nullptr;  // Never recorded, so querying it tells only of a fault.
  std::thread thread_;
  Wakeup progress_;
  std::atomic<bool> stopping_{false}, dormant_{false}, lost_{false};
  std::atomic<std::size_t> markers_{0}, commands_{0};

  // Lock order: issuing, reaping_, mutex_.
  std::mutex reaping_;
  std::vector<Ref<Command>> ended_;
  std::vector<Ref<Command>> wrecked_;  // The device may still be reading their chunks.

  Mutex mutex_;
  Lane lanes_[kMaxStreams];
  std::deque<Ref<Command>> fences_;
  std::vector<Event> spare_events_[2];
  ErrorPtr loss_;
  std::vector<Traced> trace_;
  std::size_t trace_limit_ = 0, trace_dropped_ = 0;
};

}  // namespace ga
