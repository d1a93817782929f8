// The engine's life, and the path of a command through it. steps.cpp runs the steps themselves.
#include "engine.h"

namespace ga {
namespace {

// From this many commands on, they share markers and go out in chains. Below it each has its own
// marker, so that a short kernel's call does not wait for a long one sent just after it.
constexpr std::size_t kBacklog = 8;
constexpr std::size_t kChainLengths[] = {64, 16, 4};
// CUDA's own queues block, spinning, at about a thousand launches; wait here instead.
constexpr std::size_t kMostInFlight = 1024;
constexpr std::size_t kMostInFlightIfTold = 4096;
// Memory that only unfinished work holds. Past this, allocations wait for the device.
constexpr std::size_t kMostDoomedBytes = 256 << 20;
constexpr std::size_t kMostFailuresKept = 1024;

Command& command_of(const Ref<Message>& message) { return static_cast<Command&>(*message); }

}  // namespace

Engine::Engine(std::shared_ptr<Backend> device, Ref<CallState> fault_call, Options chosen)
    : options(std::move(chosen)),
      backend(std::move(device)),
      completions_(backend, std::move(fault_call), options.device),
      heap(make_fork_safe<Heap>(backend, completions_.waker())),
      streams_(*backend, completions_, heap) {}

Status Engine::start() {
  Entered entered(*backend);
  void* pinned = nullptr;
  Status status =
      entered.status ? entered.status : backend->allocate_pinned(Arena::kBytes, &pinned);
  if (status != kOk) return status;
  arena_ = std::make_shared<Arena>(heap, pinned);
  try {
    completions_.start(heap);
  } catch (const std::system_error&) {
    return kNoThread;
  }
  return kOk;
}

void Engine::close() {
  completions_.stop();
  std::lock_guard lock(completions_.issuing);
  if (std::exchange(closed_, true)) return;
  if (abandoned_.load()) return;
  Entered entered(*backend);
  streams_.destroy();
  copiers_.stop();
  epoch_.reset();
  completions_.destroy_events();
  for (void* slot : slots_) {
    if (slot) heap->release_pinned(slot);
  }
  {
    std::lock_guard arena_lock(mutex_);
    arena_.reset();
  }
  heap->close();
}

void Engine::abandon(ErrorPtr failure) {
  abandoned_.store(true);
  completions_.lose(std::move(failure));
}

std::shared_ptr<Arena> Engine::arena() {
  if (heap->origin.inherited()) return nullptr;
  std::lock_guard lock(mutex_);
  return arena_;
}

void Engine::attend() {
  if (!attending_) attending_.emplace(*backend);
  completions_.attend(true);
}

void Engine::rest() {
  attending_.reset();
  completions_.attend(false);
}

void Engine::execute(std::span<Ref<Message>> batch, bool backlog) {
  bool lazily = backlog || batch.size() >= kBacklog;
  while (!batch.empty()) {
    attend();
    std::size_t before = completions_.commands();
    batch = batch.subspan(issue_some(batch, lazily));
    if (batch.empty() || completions_.reap()) continue;
    rest();
    await_progress(kMilli * 100, before);
  }
  if (lazily || completions_.commands() > kBacklog) completions_.reap();
}

bool Engine::poll() {
  if (completions_.idle()) return false;
  attend();
  return completions_.reap();
}

bool Engine::try_issue(Command& command) {
  Entered entered(*backend);
  Ref<Message> message(&command);
  bool issued = issue_some({&message, 1}, false);
  completions_.attend(false);
  return issued;
}

void Engine::await_progress(Nanos longest, std::size_t commands_seen) {
  completions_.await(
      longest, [&] { return completions_.commands() != commands_seen || completions_.idle(); });
}

// Returns how many it issued before one had to wait.
std::size_t Engine::issue_some(std::span<Ref<Message>> batch, bool lazily) {
  std::lock_guard lock(completions_.issuing);
  std::size_t done = 0;
  if (closed_ || completions_.lost()) {
    ErrorPtr failure = completions_.loss();
    if (!failure) failure = make_error("ClosedError", {options.device + " was closed"});
    for (Ref<Message>& message : batch) message->reject(failure);
    return batch.size();
  }
  if (completions_.commands() >= (completions_.is_told() ? kMostInFlightIfTold : kMostInFlight))
    return 0;
  while (done < batch.size()) {
    if (std::size_t chained = lazily ? issue_chain(batch.subspan(done)) : 0) {
      done += chained;
      continue;
    }
    Command& command = command_of(batch[done]);
    // Anything but a plain launch has a result, or someone waiting for it.
    bool urgent = !lazily || command.extras;
    if (!issue(command)) break;
    if (urgent && command.stream >= 0) streams_.mark(command.stream);
    ++done;
  }
  streams_.mark_all();
  return done;
}

int Engine::stream_for(Command& command) {
  if (command.stream >= 0) return command.stream;
  const Step& last = command[command.size() - 1];
  bool alone = command.size() == 1 + (command[0].kind == Step::kAllocate);
  if (alone && last.host && last.count > Arena::kLargestPiece) {
    return last.kind == Step::kUpload ? Streams::kUploads : Streams::kDownloads;
  }
  if (options.policy == kSingle) return 0;
  return (options.policy == kPerThread ? command.sender : turn_++) % options.streams;
}

// Sends the plain launches at the head of the batch as one graph, and returns how many.
std::size_t Engine::issue_chain(std::span<Ref<Message>> batch) {
  if (!options.chains || tracing() || (options.policy == kRoundRobin && options.streams > 1)) {
    return 0;
  }
  int stream = -1;
  chain_steps_.clear();
  for (const Ref<Message>& message : batch) {
    Command& command = command_of(message);
    if (command.extras || command.only.kind != Step::kLaunch || !admit(command, command.only))
      break;
    int own = stream_for(command);
    if (std::exchange(stream, own) != own && !chain_steps_.empty()) break;
    chain_steps_.push_back(&command.only);
  }
  auto fits = [&](std::size_t length) { return length <= chain_steps_.size(); };
  auto length = std::ranges::find_if(kChainLengths, fits);
  if (length == std::end(kChainLengths)) return 0;
  stream = stream_for(command_of(batch[0]));
  if (streams_.open(stream) != kOk || !launch_chain(stream, {chain_steps_.data(), *length}))
    return 0;
  for (const Ref<Message>& message : batch.first(*length)) {
    Command& command = command_of(message);
    command.stream = stream;
    command.order = issued_.load(std::memory_order_relaxed);
    count(issued_, 1);
    command.set(CallState::kIssued);
    streams_.adopt(Ref(&command));
  }
  return *length;
}

// False if the command must wait for memory.
bool Engine::issue(Command& command) {
  if (command[0].kind == Step::kAllocate && !allocate(command)) return false;
  command.order = issued_.load(std::memory_order_relaxed);
  count(issued_, 1);
  Command::Extras* extras = command.extras.get();
  if (extras) extras->issued_at = now();
  if (command[0].kind == Step::kFence) {
    streams_.latest(command[0].count ? command.sender : 0, extras->fence);
    command.set(CallState::kIssued);
    completions_.add_fence(Ref(&command));
    return true;
  }

  std::size_t done = 0;
  Status status = kOk;
  bool reaches_device =
      !command.outcome && !(command.size() == 1 && command[0].kind == Step::kAllocate);
  if (reaches_device && admit(command, command[0])) {
    command.stream = stream_for(command);
    status = streams_.open(command.stream);
    if (status == kOk) status = run_steps(command, &done);
    reaches_device = streams_[command.stream];
  } else {
    reaches_device = false;
  }
  if (status != kOk && !is_sticky(status)) {
    command.outcome = explain(command[std::min(done, command.size() - 1)], status);
  }
  if (command.outcome) fail(command, done, command.outcome);
  if (command[0].kind == Step::kAllocate) command[0].uses[0].block->ready.store(true);

  command.set(CallState::kIssued);
  if (!reaches_device) {
    command.stream = -1;
    if (is_sticky(status)) completions_.fault(status);
    command.reject(completions_.lost() ? completions_.loss() : std::move(command.outcome));
    return true;
  }
  if (extras && extras->issued && !is_sticky(status)) extras->issued->settle(command.outcome);
  streams_.adopt(Ref(&command));
  if (is_sticky(status)) {
    streams_.mark_all();
    completions_.fault(status);
  }
  return true;
}

// False if it must wait. Running one by one, earlier work would have ended and given back its
// memory; so only with nothing in flight is the device really full.
bool Engine::allocate(Command& command) {
  Block& block = *command[0].uses[0].block;
  auto busy = [this] {
    streams_.mark_all();
    return completions_.commands() > 0;
  };
  // A pool would take all that there is, from everyone, before it found that out.
  if (block.bytes > options.memory) {
    command.outcome = explain(command[0], kOutOfMemory);
    return true;
  }
  std::size_t doomed = heap->doomed_bytes();
  if (doomed > stuck_bytes_ + std::max(kMostDoomedBytes, 2 * block.bytes)) {
    if (busy()) return false;
    stuck_bytes_ = doomed = heap->doomed_bytes();
  }
  stuck_bytes_ = std::min(stuck_bytes_, doomed);
  bool may_gain = heap->doomed_bytes() > 0;
  Status status = heap->allocate(block);
  if (status == kOutOfMemory && may_gain) {
    if (busy()) return false;
    status = heap->allocate(block);  // That work may have ended just now.
  }
  if (is_sticky(status)) completions_.fault(status);
  if (status != kOk)
    command.outcome = completions_.lost() ? completions_.loss() : explain(command[0], status);
  return true;
}

// False, with the command's outcome set, if the step would read what a failure left unwritten.
bool Engine::admit(Command& command, const Step& step) {
  auto check = [&](Block& block, bool reads) {
    bool missing = block.kind == Block::kOwned && !block.address.load(std::memory_order_relaxed);
    if (!block.poison || !(reads || missing) || command.outcome) return;
    // One cause is reported to one thread once. Anyone else, or anyone later, gets it afresh.
    if (block.poisoner != command.sender || block.poison->observed.load()) {
      block.poison = make_error(block.poison->type, block.poison->arguments);
      block.poisoner = command.sender;
    }
    command.outcome = block.poison;
  };
  if (step.kind == Step::kFree) return true;
  if (step.failure) command.outcome = make_error(step.failure->type, step.failure->arguments);
  if (step.code) check(*step.code->module, true);
  for (const Use& use : step.uses) check(*use.block, use.access != Use::kOverwrite);
  return !command.outcome;
}

void Engine::fail(Command& command, std::size_t from_step, ErrorPtr failure) {
  for (std::size_t i = from_step; i < command.size(); ++i) {
    for (const Use& use : command[i].uses) {
      Block& block = *use.block;
      bool spared = block.spared.load() && command[i].kind != Step::kAllocate;
      if (use.access == Use::kRead || spared) continue;
      std::uint64_t end = use.offset + (command[i].code ? 0 : command[i].count);
      block.poisoned_from = block.poison ? std::min(block.poisoned_from, use.offset) : use.offset;
      block.poisoned_to = block.poison ? std::max(block.poisoned_to, end) : end;
      block.poison = failure;
      block.poisoner = command.sender;
    }
  }
  if (completions_.lost()) return;
  std::lock_guard lock(mutex_);
  std::erase_if(failures_, [](Unobserved& u) { return u.failure->observed.load(); });
  if (std::ranges::count(failures_, failure, &Unobserved::failure)) return;
  if (failures_.size() == kMostFailuresKept) {
    failures_.pop_front();
    ++forgotten_;
  }
  failures_.push_back({command.sender, now(), std::move(failure)});
}

std::vector<Engine::Unobserved> Engine::unobserved() {
  std::lock_guard lock(mutex_);
  std::erase_if(failures_, [](Unobserved& u) { return u.failure->observed.load(); });
  return {failures_.begin(), failures_.end()};
}

Status Engine::service_stream(Stream* out) {
  std::lock_guard lock(completions_.issuing);
  Entered entered(*backend);
  Status status = streams_.open(Streams::kService);
  service_stream_.store(*out = streams_[Streams::kService]);
  return status;
}

void Engine::await_foreign(std::span<const Stream> streams) {
  Entered entered(*backend);
  for (Stream stream : streams) {
    if (Status status = backend->synchronize(stream); is_sticky(status)) {
      return completions_.notice(status);
    }
  }
}

void Engine::skip_waits() {
  std::lock_guard lock(completions_.issuing);
  streams_.skips_waits = true;
}

void Engine::trace(std::size_t limit) {
  if (limit) completions_.trace(limit);
  tracing_.store(limit > 0);
}

}  // namespace ga
