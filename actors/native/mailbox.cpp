#include "mailbox.h"

#include <cmath>

namespace ga {
namespace {

// Longer than a sleeping sender takes to wake and send again, so that the two can fall into step.
constexpr Nanos kRunnerSpin = 200 * kMicro;
// Users choose an own runner for quick answers, and waking it adds a fifth to a small model's time.
constexpr Nanos kOwnRunnerSpin = 2 * kMilli;
// Whoever gives up part of a card for quick answers will spend a core on them too, down to 50
// requests a second. Beside other work, a sleep doubles a replayed model's time.
constexpr Nanos kReservedRunnerSpin = 20 * kMilli;

bool passes(const Message& later, const Message& earlier) {
  return later.priority && earlier.priority && *later.priority > *earlier.priority;
}

}  // namespace

std::shared_ptr<Mailbox> Mailbox::create(std::size_t limit, Ref<CallState> fault_call,
                                         bool independent) {
  auto mailbox = make_fork_safe<Mailbox>(limit, fault_call, independent);
  fault_call->watch([weak = std::weak_ptr(mailbox)](CallState& rung) {
    if (auto alive = weak.lock(); alive && rung.failure()) alive->fail_pending(rung.failure());
  });
  return mailbox;
}

// A backlog in the sink counts only against its own sender, so it leaves room for the others.
bool Mailbox::is_full_for(const Message& message) {
  if (room_taken() + (sink_ && message.native ? sink_->backlog_of(message) : 0) >= limit_)
    return true;
  return !waiting_.empty() && (!queue_.empty() || waiting_from_.contains(message.sender));
}

void Mailbox::end_wait_of(std::uint64_t sender) {
  if (--waiting_from_[sender] == 0) waiting_from_.erase(sender);
}

// True if it went straight to the sink.
bool Mailbox::enqueue(Ref<Message> message) {
  ++accepted_;
  if (message->native && sink_ && queue_.empty() && !in_python_)
    return sink_->accept(std::move(message)), true;
  message->note_queued(true);
  if (independent) message->set(CallState::kSpinsLonger);
  roomless_ += !message->takes_room;
  ranked_ = message->priority ? std::min(ranked_, queue_.size()) + 1 : 0;
  if (queue_.empty() || !passes(*message, *queue_.back())) {
    queue_.push_back(std::move(message));
  } else {
    auto stays_ahead = [&](const Ref<Message>& queued) { return !passes(*message, *queued); };
    auto place = std::partition_point(queue_.end() - (ranked_ - 1), queue_.end(), stays_ahead);
    queue_.insert(place, std::move(message));
  }
  size_.store(queue_.size());
  return false;
}

Mailbox::Verdict Mailbox::post(Message& message, const ServiceState& state, const Terms& terms) {
  if (origin.inherited()) return kRefused;
  std::unique_lock lock(mutex_);
  if (closed_.load() || state.phase.load() > terms.last_admitted_phase) return kRefused;
  if (!message.essential && fault_call_->done() && fault_call_->failure()) return kFaulted;
  bool full = terms.bounded && is_full_for(message);
  if (!full || terms.admission) message.state = &state;
  if (full) {
    if (!terms.admission) return kFull;
    auto place = waiting_.end();
    while (place != waiting_.begin() && passes(message, *std::prev(place)->message)) --place;
    waiting_.insert(place, {Ref(&message), Ref(terms.admission)});
    ++waiting_from_[message.sender];
    // The sink may have made room just before it could know that anyone waits.
    if (sink_ && !sink_->has_waiting_senders.exchange(true)) admit(lock);
    return kFull;
  }
  bool bypassed = enqueue(Ref(&message));
  std::shared_ptr<CommandSink> sink = bypassed && terms.announces ? sink_ : nullptr;
  lock.unlock();
  if (sink) sink->announce();
  if (!bypassed && terms.rings) wakeup_.ring();
  return kAccepted;
}

std::size_t Mailbox::size() {
  if (origin.inherited()) return 0;
  std::lock_guard lock(mutex_);
  return queue_.size() + (sink_ ? sink_->backlog() : 0);
}

bool Mailbox::withdraw(const CallState& admission) {
  if (origin.inherited()) return false;
  Waiting taken;
  {
    std::lock_guard lock(mutex_);
    auto found = std::ranges::find(waiting_, &admission, [](auto& w) { return w.admission.get(); });
    if (found == waiting_.end()) return false;
    taken = std::move(*found);
    waiting_.erase(found);
    end_wait_of(taken.message->sender);
  }
  auto failure = make_error("CancelledError", {"the sender gave up waiting for room"});
  taken.message->reject(failure);
  taken.admission->settle(failure);
  return true;
}

void Mailbox::remove(const Message& message) {
  if (origin.inherited()) return;
  Ref<Message> taken;
  std::unique_lock lock(mutex_);
  auto found = std::find_if(queue_.rbegin(), queue_.rend(),
                            [&](const Ref<Message>& queued) { return queued.get() == &message; });
  if (found == queue_.rend()) return;
  taken = std::move(*found);
  roomless_ -= !taken->takes_room;
  if (std::size_t(found - queue_.rbegin()) < ranked_) --ranked_;
  queue_.erase(std::next(found).base());
  admit(lock);
}

void Mailbox::fail_taken(const ErrorPtr& failure) {
  if (!taken_.empty()) taken_.back()->reject(failure);
}

void Mailbox::fail_pending(const ErrorPtr& failure) {
  // Settling fires watchers, which may come back to this mailbox, so take the orphans out first.
  std::vector<Ref<Message>> orphans;
  std::deque<Waiting> waiting;
  {
    std::lock_guard lock(mutex_);
    for (Ref<Message>& message : std::exchange(queue_, {})) {
      if (message->essential) {
        queue_.push_back(std::move(message));
      } else {
        orphans.push_back(std::move(message));
      }
    }
    size_.store(queue_.size());
    ranked_ = 0;
    roomless_ = std::ranges::count_if(queue_, [](auto& message) { return !message->takes_room; });
    waiting.swap(waiting_);
    waiting_from_.clear();
  }
  for (Ref<Message>& message : orphans) message->reject(failure);
  for (Waiting& w : waiting) {
    w.message->reject(failure);
    w.admission->settle(failure);
  }
}

void Mailbox::close() {
  std::lock_guard lock(mutex_);
  closed_.store(true);
  wakeup_.ring();
}

bool Mailbox::claim() {
  std::lock_guard lock(mutex_);
  if (std::exchange(claimed_, true)) return false;
  served_ = this;
  return true;
}

void Mailbox::attach(std::shared_ptr<CommandSink> sink) {
  std::lock_guard lock(mutex_);
  sink_.swap(sink);
}

// Whether it has ended, or a command waits for the gathered calls.
bool Mailbox::must_leave() {
  std::lock_guard lock(mutex_);
  return (closed_.load() && queue_.empty()) || (is_gathering && is_command_next());
}

std::optional<double> Mailbox::next_priority() {
  std::lock_guard lock(mutex_);
  return queue_.empty() ? std::nullopt : queue_.front()->priority;
}

bool Mailbox::holds(const ServiceState& state) {
  std::lock_guard lock(mutex_);
  auto belongs = [&](const Ref<Message>& m) { return m->state == &state && !m->essential; };
  return std::ranges::any_of(queue_, belongs) ||
         std::ranges::any_of(waiting_, belongs, &Waiting::message);
}

bool Mailbox::holds_from(std::uint64_t sender) {
  std::lock_guard lock(mutex_);
  auto is_due = [&](const Ref<Message>& m) {
    return m->sender == sender && !m->is_finaliser &&
           !m->has(CallState::kIssued | CallState::kClaimed);
  };
  return (in_python_ && std::ranges::any_of(taken_, is_due)) ||
         std::ranges::any_of(queue_, is_due) || waiting_from_.contains(sender);
}

std::int64_t Mailbox::idle_mark() {
  std::lock_guard lock(mutex_);
  return busy_ || !queue_.empty() ? -1 : accepted_;
}

void Mailbox::admit_waiting() {
  std::unique_lock lock(mutex_);
  admit(lock);
}

// Lets waiting senders in, and unlocks.
void Mailbox::admit(std::unique_lock<Mutex>& lock, bool announces) {
  std::vector<Ref<CallState>> admitted;
  std::vector<std::uint64_t> held_back;
  for (auto next = waiting_.begin(); next != waiting_.end() && room_taken() < limit_;) {
    // Waking a sender costs as much as many commands, so wait until it has room for many.
    std::size_t backlog = sink_ ? sink_->backlog_of(*next->message) : 0;
    bool is_held = std::ranges::count(held_back, next->message->sender);
    if (is_held || backlog > limit_ / 2 || backlog + room_taken() >= limit_) {
      if (!is_held) held_back.push_back(next->message->sender);
      // One event loop may have any number waiting.
      if (held_back.size() == waiting_from_.size()) break;
      ++next;
      continue;
    }
    end_wait_of(next->message->sender);
    announces |= enqueue(std::move(next->message));
    admitted.push_back(std::move(next->admission));
    next = waiting_.erase(next);
  }
  if (sink_ && waiting_.empty() && sink_->has_waiting_senders.load())
    sink_->has_waiting_senders.store(false);
  size_.store(queue_.size());
  std::shared_ptr<CommandSink> sink = announces ? sink_ : nullptr;
  lock.unlock();
  if (sink) sink->announce();
  if (!admitted.empty()) wakeup_.ring();
  for (Ref<CallState>& admission : admitted) admission->settle();
}

void Mailbox::note_taken(const Ref<Message>& message) {
  if (!is_gathering || taken_.size() > most_taken_) {
    std::erase_if(taken_, [this](Ref<Message>& old) { return !is_gathering || old->done(); });
    most_taken_ = 2 * taken_.size();
  }
  taken_.push_back(message);
}

// Passes on the commands at the head of the queue, and returns the first task behind them. With
// one, or if the runner is `leaving` anyway, it sets `behind` to a sink that has yet to issue some.
PyObject* Mailbox::take_task(bool leaving, std::shared_ptr<CommandSink>* behind) {
  for (;;) {
    std::unique_lock lock(mutex_);
    bool passed = false;
    if (is_gathering && is_command_next()) return nullptr;
    for (; sink_ && is_command_next(); queue_.pop_front(), passed = true) {
      sink_->accept(queue_.front());
    }
    Ref<Message> message;
    if ((busy_ = !queue_.empty())) {
      message = std::move(queue_.front());
      queue_.pop_front();
      roomless_ -= !message->takes_room;
      note_taken(message);
    }
    in_python_ = busy_ || leaving || is_gathering;
    *behind = in_python_ && sink_ && sink_->has_unissued() ? sink_ : nullptr;
    admit(lock, passed);
    if (!message) return nullptr;
    if (message->native) {
      message->reject(make_error("ClosedError", {"the device was closed before this command ran"}));
    } else if (PyObject* task = message->take_kept()) {  // A cancelled call has none.
      return task;
    }
  }
}

std::optional<double> Mailbox::take_items(std::vector<PyObject*>& tasks) {
  std::optional<double> next;
  std::shared_ptr<CommandSink> behind;
  {
    std::lock_guard lock(mutex_);
    for (; !queue_.empty() && queue_.front()->is_item; queue_.pop_front(), ++held_) {
      note_taken(queue_.front());
      if (PyObject* task = queue_.front()->take_kept()) tasks.push_back(task);
    }
    size_.store(queue_.size());
    if (!queue_.empty()) next = queue_.front()->priority.value_or(-INFINITY);
    if (sink_ && sink_->has_unissued()) behind = sink_;
  }
  CallState::wake_put_off();
  CallState::attend();
  if (behind) {
    WithoutGil released;
    behind->issue_before_call();
  }
  return next;
}

void Mailbox::hold(std::size_t count) {
  std::unique_lock lock(mutex_);
  held_ = count;
  admit(lock);
}

void Mailbox::idle(Nanos deadline) {
  auto has_mail = [this] { return size_.load() > 0 || closed_.load(); };
  // An event loop's next batch is ready only when it lets go of the GIL, long after its first item.
  if (!taken_.empty() && taken_.back()->is_item && !taken_.back()->is_awaited)
    return wakeup_.sleep(deadline - now(), has_mail);
  if (spinner_.spin(std::min(kRunnerSpin, deadline - now()), has_mail)) return;
  Nanos longest = reserved ? kReservedRunnerSpin : kOwnRunnerSpin;
  if (independent &&
      spin_on_spare_core(long_spinner_, std::min(longest, deadline - now()), has_mail))
    return;
  wakeup_.sleep(deadline - now(), has_mail);
}

PyObject* Mailbox::take(Nanos deadline) {
  std::shared_ptr<CommandSink> behind;
  PyObject* task = take_task(false, &behind);
  if (task && !behind) {
    CallState::wake_put_off();
    CallState::attend();
    return task;
  }
  WithoutGil released;
  CallState::wake_put_off();
  CallState::attend([&] { return task || size_.load() > 0 || now() >= deadline; });
  for (bool leaving = false; !task && !leaving; task = take_task(leaving, &behind)) {
    idle(deadline);
    leaving = ((closed_.load() || is_gathering) && must_leave()) ||
              (deadline != kForever && now() >= deadline);
  }
  if (behind) behind->issue_before_call();
  return task;
}

}  // namespace ga
