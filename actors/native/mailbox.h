// A runner's queue. Invariant: every accepted message is handed on, in the order of acceptance,
// or is failed: a Python call to the runner, and a native command to the sink once no Python call
// is ahead of it. Only a call's priority changes that order. Any thread posts; one thread, the
// runner, takes.
#pragma once

#include <deque>
#include <optional>
#include <span>
#include <unordered_map>

#include "call_state.h"

namespace ga {

// How far one service has got in closing. The phase only ever moves forward.
struct ServiceState {
  enum Phase { kOpen, kDraining, kClosing, kClosed };
  void advance(int to) {
    for (int from = phase.load(); from < to && !phase.compare_exchange_weak(from, to);) {
    }
  }
  std::atomic<int> phase{kOpen};
};

// A Python call, which keeps its task, or a native command.
struct Message : CallState {
  explicit Message(bool native = false) : CallState(native ? +kStarted : 0), native(native) {}
  // Ends a message that will never run.
  virtual void reject(ErrorPtr failure) { settle(std::move(failure)); }
  // What a time-out calls it. Any thread may ask, while it runs too.
  virtual std::string label() const { return {}; }
  // Told when it starts to wait in a mailbox, under the mailbox's lock. The sink tells it of the
  // end: a command that the sink has may finish at any moment, and let go of its memory.
  virtual void note_queued(bool) {}

  const bool native;
  const std::uint64_t sender = thread_serial();
  // A user's call has one, and may pass or be passed by its like. Nothing passes other messages.
  std::optional<double> priority;
  bool essential = false;     // Survives a fault and a missed deadline: a service's close.
  bool is_finaliser = false;  // Its sender did not ask for it, so nothing of theirs need follow it.
  bool takes_room = true;     // Whether it counts towards the mailbox's limit.
  bool is_awaited = false;    // Its sender does nothing else until it has ended.
  bool is_item = false;       // Of a batch.
  const ServiceState* state = nullptr;  // Null until it is queued. Only compared.
};

// Takes native commands, and runs them as if one by one. Any thread may call it.
struct CommandSink {
  virtual ~CommandSink() = default;
  // Takes over a command, which fixes its order. It neither blocks nor settles anything.
  virtual void accept(Ref<Message>) = 0;
  // After `accept`, with no lock held.
  virtual void announce() = 0;
  // The commands that it has not begun to issue: all, or those that count against that sender.
  virtual std::size_t backlog() const = 0;
  virtual std::size_t backlog_of(const Message&) const = 0;
  virtual bool has_unissued() const = 0;
  // Returns once a Python call could not tell that any command is still to be issued. No GIL.
  virtual void issue_before_call() = 0;

  std::atomic<bool> has_waiting_senders{false};  // If so, it calls Mailbox::admit_waiting.
};

class Mailbox : public std::enable_shared_from_this<Mailbox> {
 public:
  enum Verdict { kAccepted, kFull, kRefused, kFaulted };
  struct Terms {
    int last_admitted_phase = ServiceState::kOpen;  // In a later phase, the sender is refused.
    bool bounded = true;
    // If given and the mailbox is full, the message waits and this is settled once it is in.
    CallState* admission = nullptr;
    bool rings = true;      // If not, the sender must go on to await_answer().
    bool announces = true;  // If not, the sender tells the sink of a command that it got at once.
  };

  // Queued messages fail when `fault_call` does.
  static std::shared_ptr<Mailbox> create(std::size_t limit, Ref<CallState> fault_call,
                                         bool independent);
  Mailbox(std::size_t limit, Ref<CallState> fault_call, bool independent)
      : independent(independent), limit_(limit), fault_call_(std::move(fault_call)) {}

  Verdict post(Message&, const ServiceState&, const Terms&);
  int await_answer(Message& message) { return message.wait(kForever, &wakeup_); }
  // Takes back a message that is still waiting for room. True if it was.
  bool withdraw(const CallState& admission);
  // Takes a cancelled message out of the queue, if it is still there.
  void remove(const Message&);
  void fail_pending(const ErrorPtr&);
  // By the runner: ends the Python call that it took last, which an error has made it lose.
  void fail_taken(const ErrorPtr&);
  // The runner stops once the queue is empty.
  void close();

  // True for the one thread that is to be the runner.
  bool claim();
  // By the runner, with the GIL. Waits for a Python call and returns its task; or null
  // when `deadline` passes, the mailbox has ended, or a command waits for the gathered calls.
  PyObject* take(Nanos deadline);
  // By the runner, with the GIL, while it is gathering. Takes the tasks of the items at the head of
  // the queue, which keep their room until `hold`. Returns the priority of the message behind them,
  // if there is one: minus infinity for one that has none.
  std::optional<double> take_items(std::vector<PyObject*>& tasks);
  // By the runner: so many of the calls that it has taken count towards the limit.
  void hold(std::size_t count);
  // From any thread. Commands accepted after this go to `sink`.
  void attach(std::shared_ptr<CommandSink> sink);
  // By the sink, when its backlog has shrunk.
  void admit_waiting();

  bool is_runner() const { return served_ == this; }
  // The one that this thread is the runner of, or null.
  static const Mailbox* served() { return served_; }
  // That of the next message, if it is a call that has one.
  std::optional<double> next_priority();
  bool holds(const ServiceState&);
  // Whether a message from that thread has yet to be run or passed on.
  bool holds_from(std::uint64_t sender);
  // The messages that wait, here or in the sink.
  std::size_t size();
  // How many messages it has ever accepted, or -1 while any is unfinished.
  std::int64_t idle_mark();
  CallState& fault_call() const { return *fault_call_; }

  const ForkMark origin{};
  // Its runner serves one service, whose commands need not wait for the device's other calls.
  const bool independent;
  bool reserved = false;  // Those commands use what the device keeps for urgent work. Set first.
  // The runner's own: it has taken calls that it has yet to run, so no command may be passed on.
  bool is_gathering = false;

 private:
  struct Waiting {
    Ref<Message> message;
    Ref<CallState> admission;
  };

  PyObject* take_task(bool leaving, std::shared_ptr<CommandSink>* behind);
  std::size_t room_taken() const { return queue_.size() - roomless_ + held_; }
  bool is_command_next() const { return !queue_.empty() && queue_.front()->native; }
  bool is_full_for(const Message&);
  bool enqueue(Ref<Message>);
  void end_wait_of(std::uint64_t sender);
  void admit(std::unique_lock<Mutex>&, bool announces = false);
  void note_taken(const Ref<Message>&);
  void idle(Nanos deadline);
  bool must_leave();

  static inline thread_local const Mailbox* served_ = nullptr;

  const std::size_t limit_;
  const Ref<CallState> fault_call_;

  alignas(kCacheLine) Mutex mutex_;
  std::deque<Ref<Message>> queue_;
  std::size_t ranked_ = 0;    // The queue ends with this many calls, or has fewer, by priority.
  std::size_t roomless_ = 0;  // How many in the queue take no room.
  std::size_t held_ = 0;
  std::deque<Waiting> waiting_;
  std::unordered_map<std::uint64_t, std::size_t> waiting_from_;  // Counts by sender, above 0.
  std::shared_ptr<CommandSink> sink_;
  std::int64_t accepted_ = 0;
  bool claimed_ = false;
  bool busy_ = false;       // The runner has a call.
  bool in_python_ = false;  // It is outside take(), so it may be running one, or a batch.

  // What a spinning runner reads.
  alignas(kCacheLine) std::atomic<std::size_t> size_{0};
  std::atomic<bool> closed_{false};
  Wakeup wakeup_;

  // The runner's own, which it changes under the lock.
  alignas(kCacheLine) std::vector<Ref<Message>> taken_;  // The last call, after those it gathered.
  std::size_t most_taken_ = 0;  // Past this many, those that have ended are dropped.
  Spinner spinner_, long_spinner_;
};

}  // namespace ga
