#include "mailbox.h"

namespace ga {
namespace {

constexpr std::size_t kCommandBatch = 64;
// Longer than a sleeping sender takes to wake and send again, so that the two can fall into step.
constexpr Nanos kRunnerSpin = 200 * kMicro;
// Past this, the wake-ups that sleeping costs are a small share of a kernel's time.
constexpr Nanos kPollingSpin = kMilli;

}  // namespace

std::shared_ptr<Mailbox> Mailbox::create(std::size_t limit, Ref<CallState> fault_call) {
  auto mailbox = make_fork_safe<Mailbox>(limit, fault_call);
  fault_call->watch([weak = std::weak_ptr(mailbox)](CallState& rung) {
    if (auto alive = weak.lock(); alive && rung.failure()) alive->fail_pending(rung.failure());
  });
  return mailbox;
}

Mailbox::Verdict Mailbox::post(Message& message, const ServiceState& state, const Terms& terms) {
  if (origin.inherited()) return kRefused;
  {
    std::lock_guard lock(mutex_);
    if (closed_.load() || state.phase.load() > terms.last_admitted_phase) return kRefused;
    if (!message.essential && fault_call_->done() && fault_call_->failure()) return kFaulted;
    bool full = terms.bounded && (queue_.size() >= limit_ || !waiting_.empty());
    if (!full || terms.admission) message.state = &state;
    if (full) {
      if (terms.admission) waiting_.push_back({Ref(&message), Ref(terms.admission)});
      return kFull;
    }
    queue_.emplace_back(&message);
    size_.store(queue_.size());
    ++accepted_;
  }
  if (terms.rings) wakeup_.ring();
  return kAccepted;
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
  queue_.erase(std::next(found).base());
  admit(lock);
}

void Mailbox::fail_taken(const ErrorPtr& failure) {
  if (taken_) taken_->reject(failure);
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
    waiting.swap(waiting_);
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

void Mailbox::attach(std::shared_ptr<CommandSink> executor) {
  std::lock_guard lock(mutex_);
  attached_.swap(executor);
}

bool Mailbox::ended() {
  std::lock_guard lock(mutex_);
  return closed_.load() && queue_.empty();
}

bool Mailbox::holds(const ServiceState& state) {
  std::lock_guard lock(mutex_);
  auto belongs = [&](const Ref<Message>& m) { return m->state == &state && !m->essential; };
  return std::ranges::any_of(queue_, belongs) ||
         std::ranges::any_of(waiting_, belongs, &Waiting::message);
}

std::int64_t Mailbox::idle_mark() {
  std::lock_guard lock(mutex_);
  return busy_ || !queue_.empty() ? -1 : accepted_;
}

// Lets waiting senders in, and unlocks.
void Mailbox::admit(std::unique_lock<Mutex>& lock) {
  std::vector<Ref<CallState>> admitted;
  for (; !waiting_.empty() && queue_.size() < limit_; waiting_.pop_front(), ++accepted_) {
    queue_.push_back(std::move(waiting_.front().message));
    admitted.push_back(std::move(waiting_.front().admission));
  }
  size_.store(queue_.size());
  lock.unlock();
  for (Ref<CallState>& admission : admitted) admission->settle();
}

// The task at the head of the queue, if that is a Python call.
PyObject* Mailbox::take_task() {
  for (;;) {
    std::unique_lock lock(mutex_);
    busy_ = !queue_.empty();
    if (!busy_ || queue_.front()->native) return nullptr;
    Ref<Message> message = std::move(queue_.front());
    queue_.pop_front();
    admit(lock);
    if (PyObject* task = message->take_kept()) {  // A cancelled call has none.
      taken_ = std::move(message);
      return task;
    }
  }
}

// False if there was no native command at the head of the queue.
bool Mailbox::run_commands() {
  std::unique_lock lock(mutex_);
  auto at_command = [this] { return !queue_.empty() && queue_.front()->native; };
  for (; at_command() && batch_.size() < kCommandBatch; queue_.pop_front()) {
    batch_.push_back(std::move(queue_.front()));
  }
  if (batch_.empty()) return false;
  busy_ = true;
  bool backlog = at_command();
  std::shared_ptr<CommandSink> former;
  if (executor_ != attached_) former = std::exchange(executor_, attached_);
  // Waking a sender costs as much as many commands, so wait until it has room for many.
  if (queue_.size() <= limit_ / 2) {
    admit(lock);
  } else {
    size_.store(queue_.size());
    lock.unlock();
  }
  if (former) former->rest();
  if (executor_) {
    executor_->execute(batch_, backlog);
  } else {
    auto failure = make_error("ClosedError", {"the device was closed before this command ran"});
    for (Ref<Message>& message : batch_) message->reject(failure);
  }
  batch_.clear();
  return true;
}

void Mailbox::idle(Nanos deadline) {
  auto has_mail = [this] { return size_.load() > 0 || closed_.load(); };
  auto has_news = [&] { return has_mail() || (executor_ && executor_->poll()); };
  Nanos budget = executor_ && executor_->needs_polling() ? kPollingSpin : kRunnerSpin;
  if (spinner_.spin(std::min(budget, deadline - now()), has_news)) return;
  if (executor_) executor_->rest();
  wakeup_.sleep(deadline - now(), has_mail);
}

PyObject* Mailbox::take(Nanos deadline) {
  PyObject* task = take_task();
  if (task) {
    CallState::wake_put_off();
    return task;
  }
  WithoutGil released;
  CallState::wake_put_off();
  for (;;) {
    bool ran = run_commands();
    if ((task = take_task()) || (closed_.load() && ended())) break;
    if (deadline != kForever && now() >= deadline) break;
    if (!ran) idle(deadline);
  }
  if (executor_) executor_->rest();
  return task;
}

}  // namespace ga
