#include "ticket.h"

namespace ga {
namespace {

// Covers a small kernel's round trip, and an empty Python call's.
constexpr Nanos kWaiterSpin = 60 * kMicro;
// Covers kernels so short that waking up would be a large share of their time. Only a quarter of
// the cores, and none on a small machine, are spent this way.
constexpr Nanos kGpuSpin = kMilli;
constexpr int kFewestCoresToSpare = 8;
// A signal may be delivered to any thread, so a waiter must look for one.
constexpr Nanos kSignalCheckInterval = 50 * kMilli;

Watcher* const kFired = reinterpret_cast<Watcher*>(alignof(Watcher));

thread_local Ticket* put_off = nullptr;

std::atomic<int> spare_cores = kCores >= kFewestCoresToSpare ? kCores / 4 : 0;

}  // namespace

Ticket::~Ticket() {
  drop_kept();
  for (Watcher* w = watchers_.load(); w && w != kFired;) delete std::exchange(w, w->next);
}

bool Ticket::try_set(Flag flag, std::uint32_t unless) {
  for (std::uint32_t state = state_.load(); !(state & unless);) {
    if (state_.compare_exchange_weak(state, state | flag)) return true;
  }
  return false;
}

void Ticket::wake_put_off() {
  if (auto ticket = Ref<Ticket>::adopt(std::exchange(put_off, nullptr))) futex_wake(ticket->state_);
}

void Ticket::publish(FailurePtr failure, bool wake_later) {
  failure_ = std::move(failure);
  if (state_.fetch_or(kDone) & kSleepers) {
    if (wake_later && !put_off) {
      put_off = Ref(this).leak();
    } else {
      futex_wake(state_);
    }
  }
  // A waiter is about to take the GIL anyway; waking the notifier would only fight it for that.
  if (waiters_.load() == 0) drop_kept();

  Watcher* oldest = nullptr;
  for (Watcher* w = watchers_.exchange(kFired); w;) {
    Watcher* older = std::exchange(w->next, oldest);
    oldest = std::exchange(w, older);
  }
  while (oldest) {
    oldest->fire(*this);
    delete std::exchange(oldest, oldest->next);
  }
}

void Ticket::add(Watcher* watcher) {
  for (watcher->next = watchers_.load(); watcher->next != kFired;) {
    if (watchers_.compare_exchange_weak(watcher->next, watcher)) return;
  }
  watcher->fire(*this);
  delete watcher;
}

void Ticket::drop_kept() {
  if (PyObject* kept = take_kept()) Notifier::current->push({kept, false});
}

void Ticket::sleep(Nanos longest) {
  thread_local Spinner brief, patient;
  auto is_done = [this] { return done(); };
  Nanos end = now() + longest;
  if (brief.spin(std::min(longest, kWaiterSpin), is_done)) return;
  if (has(kOnGpu) && !has(kSleepers)) {
    if (spare_cores.fetch_sub(1) > 0) patient.spin(std::min(end - now(), kGpuSpin), is_done);
    spare_cores.fetch_add(1);
  }
  std::uint32_t state = state_.fetch_or(kSleepers) | kSleepers;
  if (Nanos left = end - now(); left > 0 && !(state & kDone)) futex_wait(state_, state, left);
}

int Ticket::wait(Nanos longest, Bell* first) {
  if (done() && !first) return 1;
  bool interrupted = false;
  waiters_.fetch_add(1);
  for (Nanos end = now() + longest; longest > 0; longest = end - now()) {
    {
      WithoutGil released;
      if (first) std::exchange(first, nullptr)->ring();
      sleep(std::min(longest, kSignalCheckInterval));
    }
    if (done() || (interrupted = PyErr_CheckSignals() < 0)) break;
  }
  waiters_.fetch_sub(1);
  bool finished = done();
  if (finished) or_park([this] { Py_XDECREF(take_kept()); });
  return interrupted ? -1 : finished;
}

}  // namespace ga
