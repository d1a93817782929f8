// Issues commands to one device. It never touches Python.
//
// A command is accepted, which fixes its order; planned onto a stream; issued; and found finished.
// The engine's own thread does the last three, but any thread may: a sender that must know that its
// command has been issued, or a runner that is about to start a Python call.
//
// engine.cpp has its life and its thread, sleep_policy.h says when that thread rests,
// scheduling.cpp decides what is issued when, and steps.cpp turns steps into calls of the backend.
#pragma once

#include <optional>

#include "branches.h"
#include "failures.h"
#include "guards.h"
#include "habit.h"
#include "sleep_policy.h"
#include "streams.h"

namespace ga {

class Engine final : public CommandSink, public std::enable_shared_from_this<Engine> {
 public:
  struct Options {
    std::string device;
    std::size_t memory;
    Streams::Policy policy;
    int streams;
    int card;      // Devices that are shares of one GPU have the same.
    bool chains;   // Whether launches go out as graphs.
    bool debug;    // See guards.h. Nothing goes out as a graph, even if it was recorded.
    bool is_host;  // Its kernels can be given the very arrays that it downloads into.
  };

  // Tells the engine's thread to stand aside, while a sender is about to issue its own command.
  class Helping {
   public:
    explicit Helping(Engine& engine) : engine_(engine) { ++engine_.helpers_; }
    Helping(const Helping&) = delete;
    ~Helping();

   private:
    Engine& engine_;
  };

  Engine(std::shared_ptr<Backend>, const std::shared_ptr<Mailbox>&, Options);
  ~Engine() override { stop_thread(); }
  Status start();
  // By the server's owner, once idle or lost. Later commands are refused.
  void close();
  // Ends all calls now. The device may still be running, so nothing is ever freed.
  void abandon(ErrorPtr);

  void accept(Ref<Message>) override;
  void announce() override;
  // For a sender that will soon wait, and issue its commands then: the first before `accept`, and
  // the second in place of `announce`. After that time, the engine's thread does when it next
  // looks.
  void leave_to_sender(Nanos until) { left_until_.store(until, std::memory_order_relaxed); }
  void announce_if_asleep();
  // Accepts a command that nobody waits for, and lets it go out with the sender's next one.
  void accept_quietly(Ref<Command>);
  bool is_dormant() const { return signals_->dormant.load(std::memory_order_relaxed); }
  std::size_t backlog_of(const Message&) const override;
  std::size_t backlog() const override;
  bool has_unissued() const override { return backlog() > 0 || running_group_.load(); }
  void issue_before_call() override;

  // These may block, so they are called without the GIL.
  // Issues an accepted command on this thread, unless it must first wait for other work.
  void issue_now(const Command&);
  // Looks for the command's end for a short while, then leaves that to the engine's thread.
  void poll_for(const Command&, const std::function<bool()>& stop);
  // Waits for up to that long, and says whether all work has ended.
  bool await_idle(Nanos longest);
  Status open_stream(int stream, Stream* out);
  // Makes a service's stream wait for the work so far on other libraries' default one.
  void follow_legacy_stream(Stream lent) {
    if (!backend->lent_streams_block()) streams_.bridge(lent, kLegacyStream);
  }
  // Waits for other libraries' streams, as `Backend::synchronize`. A fault there is the device's.
  void await_foreign(std::span<const Stream>);
  void skip_waits();
  // Adds a launch to the graph that the stream is capturing. The engine keeps no record of it.
  ErrorPtr capture(const Step&, Stream);

  void wake() { signals_->wake(); }
  bool idle() const { return backlog() == 0 && completions_.idle(); }
  // True only if new work on that stream would follow all accepted work on the block, none of which
  // has failed. It does not block.
  bool is_before(const Block&, Stream foreign);
  // True only if all of this thread's commands have ended.
  bool is_clear_of(std::uint64_t sender);
  // Whether the host must poll to see work end, as on a GPU.
  bool polls() const { return polls_; }
  void trace(std::size_t limit);
  bool tracing() const { return tracing_.load(std::memory_order_relaxed); }
  std::shared_ptr<Arena> arena();

  CompletionTracker& completions() { return completions_; }
  UnobservedFailures& failures() { return failures_; }
  std::uint64_t accepted() const { return accepted_.load(); }
  std::uint64_t launches() const { return launches_.load(); }
  std::uint64_t chained_launches() const { return chained_.load(); }

  const Options options;
  const std::shared_ptr<Backend> backend;

 private:
  // Shared with the backend, the heap and other devices' commands, which may outlive the engine.
  const std::shared_ptr<Signals> signals_ = std::make_shared<Signals>();

 public:
  const std::shared_ptr<Heap> heap;

 private:
  struct Work;
  struct Item {
    Command* command;
    const Step* step;
  };
  // Senders share these counters by their low bits. Urgent commands are counted apart.
  static constexpr std::size_t kSenderCounters = 256;
  static std::size_t counter_of(std::uint64_t sender, bool urgent) {
    return (2 * sender + urgent) % kSenderCounters;
  }

  // engine.cpp
  void serve();
  void stop_thread();
  bool reap();
  void notice(Status fault);
  void after_issuing();

  // scheduling.cpp, under the issue lock.
  void plan_accepted();
  void plan_or_defer(Command&);
  void plan(Command&, Command* reader = nullptr);
  bool try_allocate(Command&, const std::vector<Position>* earlier, std::size_t allowance);
  bool allocate_waiting();
  bool issue_round(bool may_gather = false);
  bool is_gathering(int stream);
  bool issue_group(int stream);
  bool is_ready(const Command&);
  bool joins_chains(const Command&);
  void count_taken(Command&);
  void end_unplanned(Command&);
  void reject_all();
  bool has_earlier_than(Nanos planned_at);

  // steps.cpp, under the issue lock.
  void run_group(int stream);
  Status begin(Command&, Stream);
  Status run_items(Stream);
  std::size_t launch_chain(Stream, std::span<const Item>, bool* refused);
  bool is_node(const Step&) const;
  bool build_node(Item, std::byte* params, Move&, Launch&);
  void note_ran(Item);
  Status run(Item, Stream);
  Status run_guarded(Item, Stream);
  void await_end(Position);
  Status transfer(Item, Stream);
  Status transfer_in_chunks(Item, Stream);
  Status start_timing(Command&, Stream);
  Status mark(Stream, Event* out);
  ErrorPtr explain(const Step&, Status);
  ErrorPtr explain_allocation(const Step&, Status);

  const std::weak_ptr<Mailbox> mailbox_;
  CompletionTracker completions_;
  UnobservedFailures failures_;
  std::thread thread_;
  bool polls_ = true, takes_moves_ = false;
  std::atomic<bool> tracing_{false}, abandoned_{false}, stopping_{false}, closed_{false};

  // Written by senders.
  alignas(kCacheLine) std::atomic<Command*> newest_accepted_{nullptr};
  std::atomic<int> helpers_{0};
  std::atomic<Nanos> left_until_{0};
  alignas(kCacheLine) std::atomic<std::uint64_t> accepted_{0};
  std::atomic<std::size_t> visible_unissued_{0};
  std::atomic<std::uint32_t> accepted_from_[kSenderCounters] = {};

  // Written under the issue lock.
  alignas(kCacheLine) std::atomic<std::uint32_t> taken_from_[kSenderCounters] = {};
  std::atomic<std::uint64_t> taken_{0}, launches_{0}, chained_{0};
  std::atomic<bool> running_group_{false};
  Wakeup issue_progress_;

  alignas(kCacheLine) std::mutex issuing_;
  Streams streams_;
  Nanos plan_clock_ = 0;
  std::uint64_t issued_by_senders_ = 0;
  std::deque<Ref<Command>> allocations_;  // Those that wait for memory, in order.
  std::vector<Ref<Command>> deferred_;    // Copies from other devices that have no stream yet.
  std::uint32_t allocations_of_[kSenderCounters] = {};
  bool memory_is_short_ = false;
  std::size_t stuck_bytes_ = 0;  // Dropped, but held by a graph or the like: waiting won't help.
  std::vector<Ref<Command>> flushes_, group_, scratch_;
  std::vector<Item> items_;
  std::vector<std::byte> params_;
  std::vector<Move> moves_;
  std::vector<Launch> chain_;
  Branches branches_;
  std::vector<std::pair<Command*, Command::Landing>> landings_;
  void* chunk_memory_[4] = {};  // Pinned, for each copy stream.
  Copiers copiers_;
  std::optional<GuardChecker> guard_checker_;
  bool ran_guarded_ = false;  // In the group that is being run.
  std::shared_ptr<Epoch> epoch_;

  Mutex arena_mutex_;
  std::shared_ptr<Arena> arena_;
};

}  // namespace ga
