#include "call_state.h"

namespace ga {
namespace {

// Covers a small kernel's round trip, and an empty Python call's.
constexpr Nanos kWaiterSpin = 60 * kMicro;
// Covers kernels and models so short that waking up would be a large share of their time.
constexpr Nanos kLongWaiterSpin = kMilli;
// A signal may be delivered to any thread, so a waiter must look for one.
constexpr Nanos kSignalCheckInterval = 50 * kMilli;

DoneHook* const kFired = reinterpret_cast<DoneHook*>(alignof(DoneHook));

thread_local CallState* put_off = nullptr;
thread_local CallState* attended = nullptr;

}  // namespace

CallState::~CallState() {
  drop_kept();
  for (DoneHook* w = watchers_.load(); w && w != kFired;) delete std::exchange(w, w->next);
}

bool CallState::try_set(Flag flag, std::uint32_t unless) {
  for (std::uint32_t state = state_.load(); !(state & unless);) {
    if (state_.compare_exchange_weak(state, state | flag)) return true;
  }
  return false;
}

void CallState::wake_put_off() {
  if (auto call_state = Ref<CallState>::adopt(std::exchange(put_off, nullptr)))
    futex_wake(call_state->state_);
}

void CallState::attend_when_idle() {
  if (attended == this) return;
  attend();
  attended = Ref(this).leak();
}

void CallState::attend(const std::function<bool()>& has_mail) {
  auto call = Ref<CallState>::adopt(std::exchange(attended, nullptr));
  if (!call || call->done() || call->origin.inherited()) return;
  has_mail ? call->poll(has_mail) : call->expedite();
}

void CallState::publish(ErrorPtr failure, bool wake_later) {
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

  DoneHook* oldest = nullptr;
  for (DoneHook* w = watchers_.exchange(kFired); w;) {
    DoneHook* older = std::exchange(w->next, oldest);
    oldest = std::exchange(w, older);
  }
  while (oldest) {
    oldest->fire(*this);
    delete std::exchange(oldest, oldest->next);
  }
}

void CallState::add(DoneHook* watcher) {
  for (watcher->next = watchers_.load(); watcher->next != kFired;) {
    if (watchers_.compare_exchange_weak(watcher->next, watcher)) return;
  }
  watcher->fire(*this);
  delete watcher;
}

void CallState::drop_kept() {
  if (PyObject* kept = take_kept()) Notifier::current->push({kept, false});
}

void CallState::sleep(Nanos longest) {
  thread_local Spinner brief, patient;
  auto is_done = [this] { return done(); };
  Nanos end = now() + longest;
  if (brief.spin(std::min(longest, kWaiterSpin), is_done)) return;
  if (has(kSpinsLonger) && !has(kSleepers))
    spin_on_spare_core(patient, std::min(end - now(), kLongWaiterSpin), is_done);
  std::uint32_t state = state_.fetch_or(kSleepers) | kSleepers;
  if (Nanos left = end - now(); left > 0 && !(state & kDone)) futex_wait(state_, state, left);
}

int CallState::wait(Nanos longest, Wakeup* first) {
  if (done() && !first) return 1;
  attend();
  bool interrupted = false, helped = false;
  waiters_.fetch_add(1);
  for (Nanos end = now() + longest; longest > 0; longest = end - now()) {
    {
      WithoutGil released;
      if (first) std::exchange(first, nullptr)->ring();
      if (!std::exchange(helped, true) && !origin.inherited()) help();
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
