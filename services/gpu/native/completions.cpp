#include "completions.h"

#include <sys/prctl.h>

#include <cstring>

namespace ga {
namespace {

// Polling sleeps for a 64th of the time that nothing has happened, within these bounds: so a
// wait is overrun by a fraction of itself, and a long one costs next to no CPU.
constexpr Nanos kShortestNap = 20 * kMicro;
constexpr Nanos kLongestNap = kMilli;
constexpr Nanos kWatcherSpin = 60 * kMicro;
// How long the thread goes on napping after the last work, so that the next need not wake it.
constexpr Nanos kLinger = 20 * kMilli;
constexpr std::size_t kMostSuspects = 8;

}  // namespace

CompletionTracker::CompletionTracker(std::shared_ptr<Backend> backend, Ref<CallState> fault_call,
                                     std::string device)
    : backend_(std::move(backend)),
      fault_call_(std::move(fault_call)),
      device_(std::move(device)) {}

std::function<void()> CompletionTracker::waker() const {
  return [signals = signals_] {
    signals->news.store(true);
    if (!signals->attended.load()) signals->bell.ring();
  };
}

void CompletionTracker::start(std::shared_ptr<Heap> heap) {
  heap_ = std::move(heap);
  told_ = backend_->notify_with(waker());
  backend_->create_event(false, &probe_);
  thread_ = start_native_thread("ga-completer", [this] { watch(); });
}

void CompletionTracker::stop() {
  stopping_.store(true);
  signals_->bell.ring();
  if (thread_.joinable()) thread_.join();
}

Status CompletionTracker::take_event(bool timed, Event* out) {
  {
    std::lock_guard lock(mutex_);
    if (auto& spare = spare_events_[timed]; !spare.empty()) {
      *out = spare.back();
      spare.pop_back();
      return kOk;
    }
  }
  return backend_->create_event(timed, out);
}

void CompletionTracker::recycle(Event event, bool timed) {
  std::lock_guard lock(mutex_);
  if (event) spare_events_[timed].push_back(event);
}

void CompletionTracker::destroy_events() {
  std::lock_guard reaping(reaping_);
  for (Ref<Command>& command : std::exchange(wrecked_, {})) {
    recycle(command->extras->start, true);
    recycle(command->extras->end, true);
    command->extras->landings.clear();
    command->extras->steps.clear();
  }
  recycle(std::exchange(probe_, nullptr), false);
  std::lock_guard lock(mutex_);
  for (auto& spare : spare_events_) {
    for (Event event : std::exchange(spare, {})) backend_->destroy_event(event);
  }
}

void CompletionTracker::add(int stream, Event event, std::uint64_t step,
                            std::vector<Ref<Command>>& commands) {
  {
    std::lock_guard lock(mutex_);
    Lane& lane = lanes_[stream];
    commands_ += commands.size();
    for (Ref<Command>& command : commands) lane.commands.push_back(std::move(command));
    lane.markers.push_back({event, step});
    lane.busy.store(true);
    ++markers_;
  }
  commands.clear();
  if (lost()) lose(loss());
  if (told_) {
    waker()();  // The backend may have told of this event before it was listed.
  } else if (dormant_.load()) {
    signals_->bell.ring();
  }
}

void CompletionTracker::add_fence(Ref<Command> fence) {
  {
    std::lock_guard reaping(reaping_);
    {
      std::lock_guard lock(mutex_);
      ++commands_;
      fences_.push_back(std::move(fence));
    }
    if (!lost()) finish_fences();
  }
  if (lost()) lose(loss());
}

std::pair<Event, std::uint64_t> CompletionTracker::marker_after(Stamp stamp) {
  std::lock_guard lock(mutex_);
  auto& markers = lanes_[stamp.stream].markers;
  auto found = std::ranges::lower_bound(markers, stamp.step, {}, &Marker::step);
  if (found == markers.end()) return {nullptr, 0};
  return {found->event, found->step};
}

std::uint64_t CompletionTracker::last_step_of(std::uint64_t sender, int stream) {
  std::lock_guard reaping(reaping_);  // Or one could be out of the list, and not yet settled.
  std::lock_guard lock(mutex_);
  auto& commands = lanes_[stream].commands;
  auto is_theirs = [&](const Ref<Command>& command) { return command->sender == sender; };
  auto last = std::find_if(commands.rbegin(), commands.rend(), is_theirs);
  return last == commands.rend() ? 0 : (*last)->step;
}

bool CompletionTracker::is_clear_of(std::uint64_t sender) {
  std::lock_guard lock(mutex_);
  std::size_t listed = fences_.size();
  for (const Lane& lane : lanes_) {
    if (std::ranges::count(lane.commands, sender, &Command::sender)) return false;
    listed += lane.commands.size();
  }
  return listed == commands_.load();  // The rest are being settled, and may be anyone's.
}

void CompletionTracker::attend(bool attending) {
  if (signals_->attended.load() != attending) signals_->attended.store(attending);
  if (attending || !(signals_->news.load() || (!told_ && !idle()))) return;
  signals_->news.store(true);
  signals_->bell.ring();
}

// Moves finished commands to `ended_`. Goes round until nothing more has finished, so that work
// is never found finished before what it waited for on another stream.
Status CompletionTracker::collect(std::uint64_t* reached, std::size_t* markers) {
  for (bool found = true; std::exchange(found, false);) {
    for (int s = 0; s < kMaxStreams; ++s) {
      for (Lane& lane = lanes_[s]; lane.busy.load();) {
        std::unique_lock lock(mutex_);
        Marker head = lane.markers.front();
        lock.unlock();
        Status status = backend_->query(head.event ? head.event : probe_);
        if (status == kNotReady) break;
        if (is_sticky(status)) return status;
        ErrorPtr unknown;
        if (status != kOk) {
          std::string text = " cannot tell whether this work ended: " + backend_->describe(status);
          unknown = make_error("LaunchError", {device_ + text + ".", "E1020"});
        }
        lock.lock();
        lane.markers.pop_front();
        lane.busy.store(!lane.markers.empty());
        if (head.event) spare_events_[false].push_back(head.event);
        for (; !lane.commands.empty() && lane.commands.front()->step <= head.step;
             lane.commands.pop_front()) {
          if (unknown) lane.commands.front()->outcome = unknown;
          ended_.push_back(std::move(lane.commands.front()));
        }
        reached[s] = head.step;
        ++*markers;
        found = true;
      }
    }
  }
  return kOk;
}

bool CompletionTracker::reap() {
  std::unique_lock reaping(reaping_, std::try_to_lock);
  if (!reaping) {
    if (told_) waker()();  // Whoever has the lock may already have looked.
    return false;
  }
  std::uint64_t reached[kMaxStreams] = {};
  std::size_t markers = 0;
  Status status = collect(reached, &markers);
  if (markers) {
    auto by_order = [](const Ref<Command>& c) { return c->order; };
    if (!std::ranges::is_sorted(ended_, {}, by_order)) std::ranges::sort(ended_, {}, by_order);
    for (int s = 0; s < kMaxStreams; ++s) {
      if (reached[s]) lanes_[s].finished.store(reached[s]);
    }
    for (Ref<Command>& command : ended_) finish(*command);
    commands_ -= ended_.size();
    ended_.clear();
    finish_fences();
    markers_ -= markers;
    progress_.ring();
  }
  reaping.unlock();
  if (status != kOk) notice(status);
  return markers > 0;
}

void CompletionTracker::notice(Status status) {
  std::lock_guard lock(issuing);
  if (!lost()) fault(status);
}

void CompletionTracker::finish(Command& command) {
  if (auto* extras = command.extras.get()) {
    for (auto& [from, download] : extras->landings) {
      std::memcpy(download->host, from.get(), download->count);
    }
    if (extras->start) measure(command);
  }
  command.reject(std::move(command.outcome));
}

void CompletionTracker::finish_fences() {
  auto is_passed = [this](const Ref<Command>& fence) {
    for (int s = 0; s < kMaxStreams; ++s) {
      if (!finished({s, fence->extras->fence[s]})) return false;
    }
    return true;
  };
  for (;;) {
    std::unique_lock lock(mutex_);
    auto passed = std::ranges::find_if(fences_, is_passed);
    if (passed == fences_.end()) return;
    Ref<Command> fence = std::move(*passed);
    fences_.erase(passed);
    lock.unlock();
    finish(*fence);
    --commands_;
    progress_.ring();
  }
}

void CompletionTracker::measure(Command& command) {
  Command::Extras& extras = *command.extras;
  double since_epoch = 0;
  bool known = extras.end && backend_->elapsed(extras.start, extras.end, &extras.seconds) == kOk;
  if (auto epoch = std::move(extras.epoch);
      known && epoch && backend_->elapsed(epoch->event, extras.start, &since_epoch) == kOk) {
    Nanos start = std::max(epoch->time + Nanos(since_epoch * kSecond), extras.issued_at);
    Traced record{command.label(),
                  command.sender,
                  command.stream,
                  command.sent_at,
                  extras.issued_at,
                  start,
                  start + Nanos(extras.seconds * kSecond)};
    std::lock_guard lock(mutex_);
    if (trace_.size() < trace_limit_) {
      trace_.push_back(std::move(record));
    } else {
      ++trace_dropped_;
    }
  } else if (epoch) {
    std::lock_guard lock(mutex_);
    ++trace_dropped_;
  }
  recycle(std::exchange(extras.start, nullptr), true);
  recycle(std::exchange(extras.end, nullptr), true);
}

void CompletionTracker::trace(std::size_t limit) {
  std::lock_guard lock(mutex_);
  trace_.clear();
  trace_limit_ = limit;
  trace_dropped_ = 0;
}

std::pair<std::vector<Traced>, std::size_t> CompletionTracker::take_trace() {
  std::lock_guard lock(mutex_);
  trace_limit_ = 0;
  return {std::exchange(trace_, {}), trace_dropped_};
}

ErrorPtr CompletionTracker::loss() {
  std::lock_guard lock(mutex_);
  return loss_;
}

std::vector<Ref<Command>> CompletionTracker::take_all() {
  std::lock_guard lock(mutex_);
  std::vector<Ref<Command>> all(fences_.begin(), fences_.end());
  fences_.clear();
  for (Lane& lane : lanes_) {
    for (Ref<Command>& command : std::exchange(lane.commands, {})) all.push_back(command);
    markers_ -= lane.markers.size();
    for (Marker& m : std::exchange(lane.markers, {})) {
      if (m.event) spare_events_[false].push_back(m.event);
    }
    lane.busy.store(false);
  }
  std::ranges::sort(all, {}, [](const Ref<Command>& c) { return c->order; });
  return all;
}

void CompletionTracker::fault(Status status) {
  std::lock_guard reaping(reaping_);
  std::vector<Ref<Command>> all = take_all();
  std::string cause = backend_->describe(status), names;
  std::vector<std::string> arguments{"", cause};
  for (Ref<Command>& command : all) {
    for (std::size_t i = 0; i < command->size() && arguments.size() < 2 + kMostSuspects; ++i) {
      const LoadedKernel* code = (*command)[i].code.get();
      if (!code || std::count(arguments.begin() + 2, arguments.end(), code->name)) continue;
      arguments.push_back(code->name);
      names += (names.empty() ? " In flight, oldest first: " : ", ") + arguments.back();
    }
  }
  arguments[0] = device_ + " faulted: " + cause + "." + names + (names.empty() ? "" : ".") +
                 " Only a new process can use it again; supervise() arranges that.";
  wreck(make_error("DeviceFaultError", std::move(arguments)), std::move(all));
}

void CompletionTracker::lose(ErrorPtr failure) {
  std::lock_guard reaping(reaping_);
  wreck(std::move(failure), take_all());
}

void CompletionTracker::wreck(ErrorPtr failure, std::vector<Ref<Command>> commands) {
  heap_->freeze();
  {
    std::lock_guard lock(mutex_);
    failure = loss_ ? loss_ : loss_ = failure;
  }
  lost_.store(true);
  fault_call_->settle(failure);  // First, so that whoever wakes finds the device faulted.
  // Work added since `commands` was taken saw no loss.
  for (Ref<Command>& late : take_all()) commands.push_back(std::move(late));
  for (Ref<Command>& command : commands) {
    if (PyObject* kept = command->take_kept()) heap_->keep_until_close(kept);
    if (command->extras) wrecked_.push_back(command);
    command->reject(failure);
  }
  commands_ -= commands.size();
  progress_.ring();
}

void CompletionTracker::watch() {
  prctl(PR_SET_TIMERSLACK, 1000);
  Entered entered(*backend_);
  Signals& signals = *signals_;
  Spinner spinner;
  auto called = [&] {
    return stopping_.load() || (signals.news.load() && !signals.attended.load());
  };
  for (Nanos last = now(); !stopping_.load();) {
    bool news = signals.news.exchange(false);
    if (reap() || news) last = now();
    if (heap_->has_litter()) heap_->sweep();
    if (told_) {
      // A fault may come with no work in flight.
      if (Status status = backend_->query(probe_); is_sticky(status) && !lost()) notice(status);
      signals.bell.sleep(kForever, called);
      continue;
    }
    Nanos quiet = now() - last;
    if (idle() && quiet > kLinger) {
      dormant_.store(true);
      signals.bell.sleep(kForever, [&] { return called() || !idle(); });
      dormant_.store(false);
      last = now();
    } else if (signals.attended.load()) {
      signals.bell.sleep(kLongestNap, called);
    } else if (quiet < kWatcherSpin && spinner.spin(kWatcherSpin, [&] { return reap(); })) {
      last = now();
    } else {
      signals.bell.sleep(idle() ? kLongestNap : std::clamp(quiet / 64, kShortestNap, kLongestNap),
                         called);
    }
  }
}

}  // namespace ga
