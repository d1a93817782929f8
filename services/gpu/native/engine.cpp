// The engine's life, its intake and its thread.
#include "engine.h"

#include <sys/prctl.h>

namespace ga {
namespace {

constexpr std::uint64_t kBurstRounds = 3;
constexpr Nanos kBurstRound = 30 * kMicro;
constexpr Nanos kWaiterPolling = 200 * kMicro;
constexpr Nanos kLongestQuiet = 500 * kMicro;
// A sender that issues its own commands also collects them, each time it has issued this many.
constexpr std::size_t kSenderReapInterval = 32;

}  // namespace

Engine::Engine(std::shared_ptr<Backend> device, const std::shared_ptr<Mailbox>& mailbox,
               Options chosen)
    : options(std::move(chosen)),
      backend(std::move(device)),
      heap(make_fork_safe<Heap>(backend, options.card,
                                [signals = signals_](bool at_once) {
                                  at_once ? signals->wake() : signals->wake_if_dormant();
                                })),
      mailbox_(mailbox),
      completions_(heap, Ref(&mailbox->fault_call()), options.device),
      streams_(*backend, completions_, options.policy, options.streams, options.is_host) {}

Status Engine::start() {
  Entered entered(*backend);
  void* pinned = nullptr;
  Status status =
      entered.status ? entered.status : backend->allocate_pinned(Arena::kBytes, &pinned);
  if (status != kOk) return status;
  arena_ = std::make_shared<Arena>(heap, pinned);
  polls_ = !backend->notify_with([signals = signals_] { signals->wake(); });
  takes_moves_ = options.chains && backend->takes_moves();
  completions_.start();
  try {
    thread_ = start_thread("ga-engine", [this] { serve(); });
  } catch (const std::system_error&) {
    return kNoThread;
  }
  return kOk;
}

void Engine::stop_thread() {
  stopping_.store(true);
  wake();
  if (thread_.joinable()) thread_.join();
}

void Engine::close() {
  stop_thread();
  std::lock_guard lock(issuing_);
  if (closed_.exchange(true)) return;
  reject_all();
  if (abandoned_.load()) return;
  Entered entered(*backend);
  // An export may have ended since the device was seen idle, and that sends a command.
  for (; !completions_.lost() && !completions_.idle(); std::this_thread::yield()) {
    if (Status fault = completions_.reap().fault) completions_.fault(fault);
  }
  streams_.destroy();
  copiers_.stop();
  guard_checker_.reset();
  epoch_.reset();
  completions_.destroy_events();
  for (void* memory : chunk_memory_) {
    if (memory) heap->release_pinned(memory);
  }
  {
    std::lock_guard arena_lock(arena_mutex_);
    arena_.reset();
  }
  heap->close();
}

void Engine::abandon(ErrorPtr failure) {
  abandoned_.store(true);
  completions_.lose(std::move(failure));
  if (std::unique_lock lock(issuing_, std::try_to_lock); lock) reject_all();
  wake();
}

std::shared_ptr<Arena> Engine::arena() {
  if (heap->origin.inherited()) return nullptr;
  std::lock_guard lock(arena_mutex_);
  return arena_;
}

void Engine::accept(Ref<Message> message) {
  auto& command = static_cast<Command&>(*message.leak());
  const Step& first = command[0];
  Block* allocated = first.allocates ? first.uses[0].block.get() : nullptr;
  // Held, since the command may be issued and ended as soon as it is in the list.
  Ref<Block> announced(allocated);
  if (command.visible) ++visible_unissued_;
  ++accepted_from_[counter_of(command.sender, command.urgent)];
  ++accepted_;
  command.set(CallState::kIssued);
  command.next_accepted = newest_accepted_.load(std::memory_order_relaxed);
  while (!newest_accepted_.compare_exchange_weak(command.next_accepted, &command)) {
  }
  if (announced) announced->accepted.store(true);
}

void Engine::announce() {
  if (left_until_.load(std::memory_order_relaxed)) left_until_.store(0);
  if (!closed_.load()) return signals_->wakeup.ring();
  std::lock_guard lock(issuing_);
  reject_all();
}

void Engine::announce_if_asleep() {
  if (signals_->dormant.load() || closed_.load()) announce();
}

void Engine::accept_quietly(Ref<Command> command) {
  // Only for the first, so that a run of them cannot keep the engine's thread from other work.
  if (polls_ && !backlog()) leave_to_sender(now() + kLongestQuiet);
  accept(std::move(command));
  polls_ ? announce_if_asleep() : announce();
}

bool Engine::is_before(const Block& block, Stream foreign) {
  std::unique_lock lock(issuing_, std::try_to_lock);
  if (!lock || !deferred_.empty()) return false;
  // Planning an allocation may block, and any other command is likely to be in the way.
  for (const Command* c = newest_accepted_.load(); c; c = c->next_accepted) {
    if (!c->ends_loan() || c->extras->foreign[0] != foreign) return false;
  }
  return block.address.load() && !block.poison.error && streams_.is_before(block, foreign);
}

std::size_t Engine::backlog() const {
  std::uint64_t taken = taken_.load();
  return accepted_.load() - taken;
}

std::size_t Engine::backlog_of(const Message& message) const {
  if (!message.native) return 0;
  std::size_t counter = counter_of(message.sender, static_cast<const Command&>(message).urgent);
  std::uint32_t taken = taken_from_[counter].load();
  return accepted_from_[counter].load() - taken;
}

bool Engine::is_clear_of(std::uint64_t sender) {
  for (std::size_t counter : {counter_of(sender, false), counter_of(sender, true)}) {
    if (taken_from_[counter].load() != accepted_from_[counter].load()) return false;
  }
  return completions_.is_clear_of(sender);
}

Engine::Helping::~Helping() {
  --engine_.helpers_;
  // A backend that tells of its events may have done so before the last marker was listed.
  if (engine_.backlog() || !engine_.polls_) {
    engine_.wake();
  } else {
    engine_.signals_->wake_if_dormant();
  }
}

void Engine::issue_now(const Command& command) {
  Entered entered(*backend);
  std::unique_lock lock(issuing_);
  plan_accepted();
  // Its own stream first, so that the sender does other threads' work only if it has to.
  while (!command.taken) {
    int stream = command.position.stream;
    if (!(stream >= 0 && issue_group(stream)) && !issue_round()) break;
  }
  // A fence is in no queue. What it waits for is.
  bool is_fence = command.position.stream < 0;
  while (is_fence && has_earlier_than(command.planned_at) && issue_round()) {
  }
  std::uint64_t ordinal = ++issued_by_senders_;
  lock.unlock();
  after_issuing();
  if (polls_ && ordinal % kSenderReapInterval == 0) reap();
}

void Engine::issue_before_call() {
  {
    Helping helping(*this);
    Entered entered(*backend);
    std::unique_lock lock(issuing_);
    plan_accepted();
    for (Nanos until = plan_clock_; has_earlier_than(until + 1) && issue_round();) {
    }
    lock.unlock();
    after_issuing();
  }
  // The rest wait for the device. The call can tell only if it shares memory with them.
  auto may_go = [this] { return visible_unissued_.load() == 0; };
  while (!may_go()) issue_progress_.sleep(kForever, may_go);
  std::lock_guard until_the_last_is_out(issuing_);
}

void Engine::after_issuing() {
  if (auto mailbox = has_waiting_senders.load() ? mailbox_.lock() : nullptr)
    mailbox->admit_waiting();
}

void Engine::poll_for(const Command& command, const std::function<bool()>& stop) {
  if (backlog() && command.has(CallState::kIssued)) {
    Helping helping(*this);
    issue_now(command);
  }
  if (polls_) {
    Entered entered(*backend);
    thread_local Spinner spinner;
    bool reaped = false;
    spinner.spin(kWaiterPolling, [&] { return reaped |= reap(), command.done() || stop(); });
    if (reaped && backlog()) wake();
  }
  if (!command.done()) wake();
}

bool Engine::await_idle(Nanos longest) {
  if (idle()) return true;
  wake();
  completions_.await(backlog() ? std::min(longest, kMilli) : longest, [this] { return idle(); });
  return idle();
}

bool Engine::reap() {
  CompletionTracker::Reaped reaped = completions_.reap();
  if (reaped.contended && !polls_) wake();
  if (reaped.fault != kOk) notice(reaped.fault);
  return reaped.any;
}

void Engine::notice(Status fault) {
  std::lock_guard lock(issuing_);
  if (closed_.load()) return;
  if (!completions_.lost()) completions_.fault(fault);
  reject_all();
}

// What the engine's thread does and sees, for its SleepPolicy.
struct Engine::Work {
  static Nanos now() { return ga::now(); }
  bool has_accepted() const { return engine.newest_accepted_.load(); }
  bool is_left_to_sender() const {
    Nanos until = engine.left_until_.load();
    return engine.helpers_.load() > 0 || (until && now() <= until);
  }
  std::uint64_t issued_by_anyone() const { return engine.taken_.load(); }
  bool has_backlog() const { return engine.backlog(); }
  bool has_in_flight() const { return !engine.completions_.idle(); }
  bool has_in_flight_before(Nanos time) const { return engine.completions_.has_before(time); }
  bool must_expire() const { return engine.heap->must_expire(); }

  bool issue() {
    if (!engine.polls_) let_burst_gather();
    std::unique_lock lock(engine.issuing_);
    engine.plan_accepted();
    bool issued = engine.issue_round(true);
    lock.unlock();
    engine.after_issuing();
    return issued;
  }
  bool reap() { return engine.reap(); }
  void tidy() {
    if (engine.heap->needs_sweep()) engine.heap->sweep();
    engine.heap->expire();
  }
  bool spin(Nanos longest, auto ready) {
    rounds_in_a_row = 0;
    return spinner.spin(longest, ready);
  }
  void sleep(Nanos longest, auto ready) {
    // A fault may come with no work in flight.
    Status status = engine.polls_ ? kOk : engine.completions_.probe();
    if (is_sticky(status) && !engine.completions_.lost()) engine.notice(status);
    engine.signals_->wakeup.sleep(longest, ready);
  }

  // Keeping right behind a sender's burst takes its cache lines away after every few commands.
  // Waiting for more gains only on the host, where a round calls no driver.
  void let_burst_gather() {
    rounds_in_a_row = has_accepted() ? rounds_in_a_row + 1 : 0;
    if (rounds_in_a_row <= kBurstRounds || usable_cores < 2) return;
    while (now() < last_round + kBurstRound && !engine.signals_->news.load()) relax();
    last_round = now();
  }

  Engine& engine;
  Spinner spinner = {};
  std::uint64_t rounds_in_a_row = 0;
  Nanos last_round = 0;
};

void Engine::serve() {
  prctl(PR_SET_TIMERSLACK, 1000);
  Entered entered(*backend);
  Work work{*this};
  for (SleepPolicy policy(work, *signals_, polls_); !stopping_.load();) policy.take_turn();
}

Status Engine::open_stream(int stream, Stream* out) {
  std::lock_guard lock(issuing_);
  Entered entered(*backend);
  Status status = closed_.load() ? kInvalidValue : streams_.open(stream);
  *out = streams_.handle(stream);
  return status;
}

void Engine::await_foreign(std::span<const Stream> streams) {
  Entered entered(*backend);
  for (Stream stream : streams) {
    if (Status status = backend->synchronize(stream); is_sticky(status)) return notice(status);
  }
}

void Engine::skip_waits() {
  std::lock_guard lock(issuing_);
  streams_.skips_waits = true;
}

void Engine::trace(std::size_t limit) {
  if (limit) completions_.trace(limit);
  tracing_.store(limit > 0);
}

}  // namespace ga
