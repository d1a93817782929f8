// A runner's queue. Invariant: every accepted message is handed to the runner, in the order of
// acceptance, or is failed. Any thread posts; one thread, the runner, takes.
#pragma once

#include <deque>
#include <span>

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

  const bool native;
  bool essential = false;  // Survives a fault and a missed deadline: a service's close.
  const ServiceState* state = nullptr;  // Null until it is queued. Only compared.
};

// Runs native commands. Called by the runner alone, without the GIL.
struct CommandSink {
  virtual ~CommandSink() = default;
  // Takes over the messages. `backlog` says that more commands are right behind them.
  virtual void execute(std::span<Ref<Message>>, bool backlog) = 0;
  // The runner is spinning, and has time to look for finished work. True if it found any.
  virtual bool poll() = 0;
  // Whether work is on a device that only polling can find finished.
  virtual bool needs_polling() = 0;
  // The runner is leaving, to sleep or to run Python.
  virtual void rest() = 0;
};

class Mailbox : public std::enable_shared_from_this<Mailbox> {
 public:
  enum Verdict { kAccepted, kFull, kRefused, kFaulted };
  struct Terms {
    int last_admitted_phase = ServiceState::kOpen;  // In a later phase, the sender is refused.
    bool bounded = true;
    // If given and the mailbox is full, the message waits and this is settled once it is in.
    CallState* admission = nullptr;
    bool rings = true;  // If not, the sender must go on to await_answer().
  };

  // Queued messages fail when `fault_call` does.
  static std::shared_ptr<Mailbox> create(std::size_t limit, Ref<CallState> fault_call);
  Mailbox(std::size_t limit, Ref<CallState> fault_call)
      : limit_(limit), fault_call_(std::move(fault_call)) {}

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
  // By the runner, with the GIL. Executes native commands until a Python call comes, and returns
  // its task; or null when `deadline` passes or the mailbox has ended.
  PyObject* take(Nanos deadline);
  // From any thread. Commands accepted after this go to `executor`.
  void attach(std::shared_ptr<CommandSink> executor);

  bool is_runner() const { return served_ == this; }
  bool ended();
  bool holds(const ServiceState&);
  std::size_t size() const { return size_.load(); }
  // How many messages it has ever accepted, or -1 while any is unfinished.
  std::int64_t idle_mark();
  CallState& fault_call() const { return *fault_call_; }

  const ForkMark origin{};

 private:
  struct Waiting {
    Ref<Message> message;
    Ref<CallState> admission;
  };

  PyObject* take_task();
  bool run_commands();
  void admit(std::unique_lock<Mutex>&);
  void idle(Nanos deadline);

  static inline thread_local const Mailbox* served_ = nullptr;

  const std::size_t limit_;
  const Ref<CallState> fault_call_;

  alignas(kCacheLine) Mutex mutex_;
  std::deque<Ref<Message>> queue_;
  std::deque<Waiting> waiting_;
  std::shared_ptr<CommandSink> attached_;
  std::int64_t accepted_ = 0;
  bool claimed_ = false;
  bool busy_ = false;

  // What a spinning runner reads.
  alignas(kCacheLine) std::atomic<std::size_t> size_{0};
  std::atomic<bool> closed_{false};
  Wakeup wakeup_;

  // The runner's own.
  alignas(kCacheLine) std::shared_ptr<CommandSink> executor_;
  std::vector<Ref<Message>> batch_;
  Ref<Message> taken_;
  Spinner spinner_;
};

}  // namespace ga
