// Turns a command's steps into calls of the backend. All of it is under the issue lock.
#include <cstring>

#include "engine.h"

namespace ga {
namespace {

constexpr std::size_t kLongestReplayedChain = 256;
constexpr std::size_t kSlotBytes = 16 << 20;
// Event times are single-precision milliseconds: good to a fraction of a microsecond this long.
constexpr Nanos kEpochLife = 2 * kSecond;
constexpr Nanos kEpochPatience = 200 * kMilli;  // Only a paused or stalled device spends it.

Address address_of(const void* pointer) { return reinterpret_cast<Address>(pointer); }

bool fits_a_chain(const Step& step) {
  return step.kind == Step::kLaunch && !step.geometry.cooperative && !step.geometry.cluster[0];
}

}  // namespace

// Copies the arguments to `params`, with the buffers' addresses put in.
Launch Engine::resolve(const Step& step, std::byte* params) {
  std::copy(step.params.begin(), step.params.end(), params);
  for (const Use& use : step.uses) {
    Address address = use.address();
    if (use.parameter >= 0) std::memcpy(params + use.parameter, &address, sizeof address);
  }
  return {step.code->function, step.geometry, {params, step.params.size()}, step.code->offsets};
}

// False if nothing was launched. Launched singly, the steps will show which one is at fault.
bool Engine::launch_chain(int stream, std::span<const Step* const> steps) {
  auto padded = [](const Step* step) { return (step->params.size() + 15) / 16 * 16; };
  std::size_t bytes = 0;
  for (const Step* step : steps) {
    if (!fits_a_chain(*step)) return false;
    bytes += padded(step);
  }
  params_.resize(std::max(params_.size(), bytes));
  chain_.clear();
  std::byte* params = params_.data();
  for (const Step* step : steps) {
    if (streams_.order(stream, *step) != kOk) return false;
    chain_.push_back(resolve(*step, std::exchange(params, params + padded(step))));
  }
  if (backend->launch_chain(streams_[stream], chain_) != kOk) return false;
  count(launches_, steps.size());
  count(chained_, steps.size());
  return true;
}

// Stops at the first step that fails, or that is not admitted; `done` counts those before it.
Status Engine::run_steps(Command& command, std::size_t* done) {
  if (tracing()) command.extended().timed = true;
  Command::Extras* extras = command.extras.get();
  Stream stream = streams_[command.stream];
  Status status = kOk;
  for (std::size_t i = 0; extras && i < extras->foreign.size() && status == kOk; ++i) {
    status = streams_.bridge(stream, extras->foreign[i]);
    // PyTorch waits for the device before it captures, so no work is left that could use the
    // memory.
    if (status == kCapturing && command[0].kind == Step::kFree) status = kOk;
  }
  if (status == kOk && extras && extras->timed) {
    // Time spent waiting for other streams is not the command's own.
    status = streams_.order(command.stream, command[0]);
    if (status == kOk) status = start_timing(command);
  }
  bool chains = extras && (extras->replayed || options.chains);
  while (status == kOk && *done < command.size() && admit(command, command[*done])) {
    chain_steps_.clear();
    for (std::size_t i = *done; chains && i < command.size(); ++i) {
      if (chain_steps_.size() == kLongestReplayedChain || !fits_a_chain(command[i])) break;
      if (!admit(command, command[i])) {
        command.outcome = nullptr;  // Its turn has not come; the steps before it still run.
        break;
      }
      chain_steps_.push_back(&command[i]);
    }
    // A graph of a new length must be built, which pays only if it will be used again.
    std::size_t n = chain_steps_.size();
    if (chains && !extras->replayed) n = n >= 64 ? 64 : n >= 16 ? 16 : 0;
    if (n > 1 && (chains = launch_chain(command.stream, {chain_steps_.data(), n}))) {
      *done += n;
    } else if ((status = run(command, command[*done])) == kOk) {
      ++*done;
    }
  }
  if (extras && extras->start && completions_.take_event(true, &extras->end) == kOk) {
    backend->record(extras->end, stream);
  }
  bool hands_back = extras && command[0].kind != Step::kFree;
  for (std::size_t i = 0; hands_back && i < extras->foreign.size(); ++i) {
    Status bridged = streams_.bridge(extras->foreign[i], stream);
    status = status ? status : bridged;
  }
  return status;
}

Status Engine::run(Command& command, const Step& step) {
  if (step.kind == Step::kAllocate) return kOk;
  Status status = streams_.order(command.stream, step);
  if (status != kOk) return status;
  Stream stream = streams_[command.stream];
  params_.resize(std::max(params_.size(), step.params.size()));
  switch (step.kind) {
    case Step::kLaunch:
      status = backend->launch(stream, resolve(step, params_.data()));
      break;
    case Step::kLoop: {
      const Use* last = step.uses.end();
      Loop loop{last[-2].address(), last[-1].address(), std::uint32_t(step.count)};
      if (loop.flag == loop.report) loop.flag = 0;
      status = backend->launch_loop(stream, resolve(step, params_.data()), loop);
      break;
    }
    case Step::kCopy:
      if (!step.count) break;
      status = backend->copy(stream, step.uses[0].address(), step.uses[1].address(), step.count);
      break;
    case Step::kFill:
      if (!step.count) break;
      status = backend->fill(stream, step.uses[0].address(), step.params.begin(),
                             step.params.size(), step.count / step.params.size());
      break;
    case Step::kUpload:
    case Step::kDownload:
      if (step.count) status = transfer(command, step);
      break;
    default:
      break;
  }
  if (status != kOk) return status;
  if (step.code) count(launches_, 1);
  for (const Use& use : step.uses) {
    Block& block = *use.block;
    bool whole =
        block.kind == Block::kModule
            ? use.offset <= block.poisoned_from && block.poisoned_to <= use.offset + step.count
            : step.kind == Step::kLoop || step.count == block.bytes;
    if (use.access == Use::kOverwrite && whole) block.poison = nullptr;
  }
  return kOk;
}

Status Engine::transfer(Command& command, const Step& step) {
  std::byte* pinned = step.staged.get();
  if (!pinned && step.kind == Step::kDownload) {
    if (Arena::Piece piece = arena_->take(step.count)) {
      pinned = piece.get();
      command.extras->landings.push_back({std::move(piece), &step});
    }
  }
  if (!pinned && backend->is_pinned(step.host, step.count)) pinned = step.host;
  if (!pinned) return transfer_in_chunks(command, step);
  Address to = step.uses[0].address(), from = address_of(pinned);
  if (step.kind == Step::kDownload) std::swap(to, from);
  return backend->copy(streams_[command.stream], to, from, step.count);
}

// Two streams take turns, each with a pinned slot: while one's chunk crosses the bus, the CPU
// copies the other's. It is all in stream order, so the issuer waits for none of it.
Status Engine::transfer_in_chunks(Command& command, const Step& step) {
  bool up = step.kind == Step::kUpload;
  int first = up ? Streams::kUploads : Streams::kDownloads;
  Status status = kOk;
  auto then = [&](auto action) { status = status ? status : action(); };
  for (int lane : {first, first + 1}) {
    void*& slot = slots_[lane - Streams::kUploads];
    then([&] { return slot ? kOk : backend->allocate_pinned(kSlotBytes, &slot); });
    then([&] { return streams_.open(lane); });
    then([&] { return streams_.join(lane, command.stream); });
  }
  if (status != kOk) return status;

  std::size_t chunk = std::clamp<std::size_t>(step.count / 8 / 4096 * 4096, 1 << 20, kSlotBytes);
  for (std::size_t start = 0; start < step.count && status == kOk; start += chunk) {
    int lane = first + start / chunk % 2;
    void* slot = slots_[lane - Streams::kUploads];
    std::size_t bytes = std::min(chunk, step.count - start);
    Address device = step.uses[0].address() + start;
    std::byte* host = step.host + start;
    Chunk& part =
        command.extras->chunks.emplace_back(up ? Chunk{&copiers_, slot, host, bytes, false}
                                               : Chunk{&copiers_, host, slot, bytes, true});
    if (!up) then([&] { return backend->copy(streams_[lane], address_of(slot), device, bytes); });
    then([&] { return backend->call(streams_[lane], Chunk::run, &part); });
    if (up) then([&] { return backend->copy(streams_[lane], device, address_of(slot), bytes); });
  }
  // Also after an error: the command must not end while its earlier chunks are running.
  for (int lane : {first, first + 1}) {
    Status joined = streams_.join(command.stream, lane);
    then([&] { return joined; });
  }
  return status;
}

Status Engine::start_timing(Command& command) {
  Command::Extras& extras = *command.extras;
  if (tracing() && (!epoch_ || now() - epoch_->time > kEpochLife)) {
    Event event = nullptr;
    Status status = streams_.open(Streams::kClock);
    if (status == kOk) status = completions_.take_event(true, &event);
    Nanos passed = now();
    if (status == kOk) status = backend->record(event, streams_[Streams::kClock]);
    if (status != kOk) return status;
    // Until the device passes the event it tells no time, and a command that ended first would be
    // lost. It was passed just after the last look that found it had not been.
    for (Nanos look = passed, end = look + kEpochPatience;
         look < end && backend->query(event) == kNotReady; look = now()) {
      passed = look;
      std::this_thread::yield();
    }
    epoch_.reset(new Epoch{event, passed}, [device = backend](Epoch* epoch) {
      device->destroy_event(epoch->event);
      delete epoch;
    });
  }
  if (tracing()) extras.epoch = epoch_;
  extras.issued_at = now();
  Status status = completions_.take_event(true, &extras.start);
  return status ? status : backend->record(extras.start, streams_[command.stream]);
}

ErrorPtr Engine::explain(const Step& step, Status status) {
  if (status == kOutOfMemory && step.kind == Step::kAllocate) {
    return make_error(
        "OutOfMemoryError",
        {options.device + " has no room for " + std::to_string(step.uses[0].block->bytes) +
         " bytes; this library holds " + std::to_string(heap->live_bytes()) +
         " there. Drop or free buffers, or work in smaller pieces."});
  }
  std::string text =
      options.device + " refused " +
      (step.code ? std::string("a launch of ") + step.code->name : "a copy or fill") + ": " +
      backend->describe(status) + ".";
  if (status == kOutOfMemory) return make_error("OutOfMemoryError", {text});
  return make_error("LaunchError", {text, "E1020"});
}

}  // namespace ga
