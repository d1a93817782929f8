// Turns a command's steps into calls of the backend. All of it is under the issue lock.
#include <bit>
#include <cstring>

#include "engine.h"

namespace ga {
namespace {

constexpr std::size_t kLongestChain = 64;
constexpr std::size_t kLongestReplayedChain = 256;
// A graph of a new length must be built, so longer chains are cut to a power of two.
constexpr std::size_t kLongestExactChain = 8;
// Up to these sizes a kernel copies and fills as fast as the driver, and can be part of a chain.
constexpr std::size_t kLargestMove = 4 << 20, kLargestHostMove = 32 << 10;
constexpr std::size_t kChunkBytes = 16 << 20;
// Event times are single-precision milliseconds: good to a fraction of a microsecond this long.
constexpr Nanos kEpochLife = 2 * kSecond;
constexpr Nanos kEpochPatience = 200 * kMilli;  // Only a paused or stalled device spends it.

Address address_of(const void* pointer) { return reinterpret_cast<Address>(pointer); }

std::size_t padded_params(const Step& step) { return (step.params.size() + 15) / 16 * 16; }

// Copies the arguments to `params`, with the buffers' addresses put in.
Launch resolve(const Step& step, std::byte* params) {
  std::copy(step.params.begin(), step.params.end(), params);
  for (const Use& use : step.uses) {
    Address address = use.address();
    if (use.parameter >= 0) std::memcpy(params + use.parameter, &address, sizeof address);
  }
  return {step.kernel->function, step.geometry, {params, step.params.size()}, step.kernel->offsets};
}

}  // namespace

// Runs `group_`, which has been taken from one stream's queue, and puts a marker behind it.
void Engine::run_group(int number) {
  const Position last = group_.back()->position;
  Stream stream = streams_.handle(number);
  Status fault = kOk;
  auto check = [&](Command& command, Status status) {
    if (is_sticky(status)) fault = status;
    if (status != kOk && !command.outcome) command.outcome = explain(command[0], status);
  };
  // Anything put on a stream that is being captured would join that graph, so use one of ours.
  bool captured = streams_.is_captured(number);
  if (captured && streams_.open(0) == kOk) {
    stream = streams_.handle(0);
    completions_.make_wait(*backend, stream, {number, group_[0]->position.index - 1});
  }

  items_.clear();
  for (Ref<Command>& command : group_) {
    check(*command, begin(*command, stream));
    for (std::size_t i = 0; i < command->size(); ++i) {
      if (captured && !(*command)[i].does_nothing()) check(*command, kCapturing);
      items_.push_back({command.get(), &(*command)[i]});
    }
  }
  if (fault == kOk) fault = run_items(stream);

  SmallVector<std::pair<Ref<CallState>, ErrorPtr>, 1> to_tell;
  std::vector<Ref<Command>> refused;
  for (Ref<Command>& command : group_) {
    Command::Extras* extras = command->extras.get();
    if (extras && extras->start && completions_.take_event(true, &extras->end) == kOk) {
      backend->record(extras->end, stream);
    }
    if (extras && command->reached_device && (*command)[0].kind != Step::kFree) {
      for (Stream foreign : extras->foreign) check(*command, streams_.bridge(foreign, stream));
    }
    if (fault != kOk) continue;
    if (command->outcome) failures_.add(*command);
    if (extras && extras->call_began && !command->outcome) {
      command->outcome = failures_.first_of(command->sender, extras->call_began);
    }
    if (!command->reached_device && !(extras && extras->start)) {
      refused.push_back(std::move(command));
    } else if (extras && extras->issued) {
      to_tell.emplace_back(extras->issued, command->outcome);
    }
  }
  std::erase_if(group_, [](const Ref<Command>& command) { return !command; });

  Event marker = nullptr;
  if (fault == kOk) fault = mark(stream, &marker);
  // Before the marker is listed, or a fence behind them could end first.
  for (Ref<Command>& command : refused) command->reject(std::move(command->outcome));
  completions_.add(last, marker, group_);
  if (fault != kOk) completions_.fault(fault);
  for (auto& [issued, outcome] : to_tell) issued->settle(std::move(outcome));
  if (!refused.empty()) completions_.forget(refused.size());
  if (std::exchange(ran_guarded_, false)) await_end(last);
}

// In debug mode a launch ends before the next is issued, or it would share the blame for its fault.
void Engine::await_end(Position launch) {
  for (; !completions_.lost() && !completions_.finished(launch); std::this_thread::yield()) {
    if (Status fault = completions_.reap().fault) completions_.fault(fault);
  }
}

// Makes the stream wait for all that the command follows. That is done even if it will not run:
// later commands count on following it.
Status Engine::begin(Command& command, Stream stream) {
  Status status = kOk;
  for (Position earlier : command.waits) {
    if (status == kOk) status = completions_.make_wait(*backend, stream, earlier);
  }
  if (tracing()) command.extended().timed = true;
  Command::Extras* extras = command.extras.get();
  if (!extras) return status;
  for (auto& [engine, source, ready] : extras->sources) {
    // A source that was issued well may have been lost since.
    bool has_ended = source->done();
    if (const ErrorPtr& failure = has_ended ? source->failure() : ready->failure()) {
      failure->observed.store(true);  // From here on it is this command's, and its readers'.
      if (!command.outcome) command.outcome = make_error(failure->type, failure->arguments);
    } else if (status == kOk && !has_ended) {
      status = engine->completions_.make_wait(*backend, stream, source->position);
    }
  }
  for (Stream foreign : extras->foreign) {
    if (status == kOk) status = streams_.bridge(stream, foreign);
    // PyTorch waits for the device before it captures, so nothing is left that uses the memory.
    if (status == kCapturing && command[0].kind == Step::kFree) status = kOk;
  }
  // Last, since time spent waiting for other streams is not the command's own.
  bool is_timed = extras->timed && status == kOk && is_clean(command, command[0]);
  return is_timed ? start_timing(command, stream) : status;
}

// Runs `items_`, in chains where it can. It stops only at a fault, which it returns.
Status Engine::run_items(Stream stream) {
  bool chain_refused = false;  // Launched singly, the steps will show which one is at fault.
  for (std::span<const Item> rest = items_; !rest.empty();) {
    if (std::size_t chained = chain_refused ? 0 : launch_chain(stream, rest, &chain_refused)) {
      rest = rest.subspan(chained);
      continue;
    }
    auto [command, step] = rest[0];
    if (!command->outcome) check_poison(*command, *step);
    if (!command->outcome) {
      command->reached_device |= step->kind != Step::kAllocate;
      Status status = step->origin ? run_guarded(rest[0], stream) : run(rest[0], stream);
      if (is_sticky(status)) return status;
      if (status == kOk) note_ran(rest[0]);
      if (status != kOk) command->outcome = explain(*step, status);
    }
    if (command->outcome) add_poison(*command, *step);
    rest = rest.subspan(1);
  }
  return kOk;
}

// Whether the step can be part of a chain.
bool Engine::is_node(const Step& step) const {
  if (step.kind == Step::kLaunch) return true;
  if (!takes_moves_ || step.count == 0) return false;
  switch (step.kind) {
    case Step::kCopy:
      return step.count <= kLargestMove && (step.uses[1].access != Use::kRemoteRead ||
                                            step.uses[1].block->heap->card == heap->card);
    case Step::kFill:
      return step.count <= kLargestMove && sizeof Move::pattern % step.params.size() == 0 &&
             step.uses[0].offset % step.params.size() == 0;
    case Step::kUpload:
      return step.count <= kLargestHostMove && step.staged;
    case Step::kDownload:
      return step.count <= kLargestHostMove;
    default:
      return false;
  }
}

// False if a download finds no pinned memory to go through.
bool Engine::build_node(Item item, std::byte* params, Move& move, Launch& launch) {
  const Step& step = *item.step;
  if (step.kind == Step::kLaunch) return launch = resolve(step, params), true;
  move = {step.uses[0].address(), 0, step.count, {}};
  if (step.kind == Step::kCopy) move.from = step.uses[1].address();
  if (step.kind == Step::kUpload) move.from = address_of(step.staged.get());
  if (step.kind == Step::kFill) {
    for (std::size_t i = 0; i < sizeof move.pattern; ++i)
      move.pattern[i] = step.params[i % step.params.size()];
  }
  if (step.kind == Step::kDownload && options.is_host) {
    move.from = std::exchange(move.to, address_of(step.host));
  } else if (step.kind == Step::kDownload) {
    Arena::Piece piece = arena_->take(step.count);
    if (!piece) return false;
    move.from = std::exchange(move.to, address_of(piece.get()));
    landings_.push_back({item.command, {std::move(piece), &step}});
  }
  launch = {nullptr, {}, {}, {}, &move};
  return true;
}

// Sends the first items as one graph, and returns how many. 0 if nothing was launched.
std::size_t Engine::launch_chain(Stream stream, std::span<const Item> items, bool* refused) {
  bool replayed = items[0].command->extras && items[0].command->extras->replayed;
  if (!(options.chains || replayed) || options.debug || items[0].step->does_nothing()) return 0;
  std::size_t nodes = 0, bytes = 0;
  for (auto [command, step] : items) {
    if (nodes == (replayed ? kLongestReplayedChain : kLongestChain)) break;
    if (!(step->does_nothing() || is_node(*step)) || !is_clean(*command, *step)) break;
    nodes += !step->does_nothing();
    bytes += padded_params(*step);
  }
  if (!replayed && nodes > kLongestExactChain) nodes = std::bit_floor(nodes);
  if (nodes == 0) return 0;

  params_.resize(std::max(params_.size(), bytes));
  moves_.resize(nodes);
  chain_.resize(nodes);
  branches_.clear();
  bool has_branches = options.policy != Streams::kSingle && !options.is_host;
  std::size_t used = 0, built = 0;
  for (std::byte* params = params_.data(); built < nodes && !*refused; ++used) {
    if (items[used].step->does_nothing()) continue;
    *refused = !build_node(items[used], params, moves_[built], chain_[built]);
    params += padded_params(*items[used].step);
    if (has_branches) branches_.add(*items[used].step, items[used].command->visible);
    ++built;
  }
  if (!*refused && has_branches) branches_.apply(chain_);
  *refused = *refused || backend->launch_chain(stream, chain_) != kOk;
  for (auto& [command, landing] : landings_) {
    if (!*refused) command->extended().landings.push_back(std::move(landing));
  }
  landings_.clear();
  if (*refused) return 0;
  std::uint64_t before = launches_.load(std::memory_order_relaxed);
  for (Item item : items.first(used)) {
    item.command->reached_device = true;
    note_ran(item);
  }
  if (std::uint64_t launched = launches_.load() - before; launched > 1) chained_ += launched;
  return used;
}

void Engine::note_ran(Item item) {
  if (item.step->kernel)
    launches_.store(launches_.load(std::memory_order_relaxed) + 1, std::memory_order_release);
  clear_poison(*item.step);
}

Status Engine::run(Item item, Stream stream) {
  const Step& step = *item.step;
  params_.resize(std::max(params_.size(), step.params.size()));
  if (step.kind == Step::kLaunch) return backend->launch(stream, resolve(step, params_.data()));
  if (step.does_nothing() || step.count == 0) return kOk;
  if (step.kind == Step::kLoop) {
    const Use* last = step.uses.end();
    Loop loop{last[-2].address(), last[-1].address(), std::uint32_t(step.count)};
    if (loop.flag == loop.report) loop.flag = 0;
    return backend->launch_loop(stream, resolve(step, params_.data()), loop);
  }
  Address to = step.uses[0].address();
  if (step.kind == Step::kCopy)
    return backend->copy(stream, to, step.uses[1].address(), step.count);
  if (step.kind != Step::kFill) return transfer(item, stream);
  return backend->fill(stream, to, step.params.begin(), step.params.size(),
                       step.count / step.params.size());
}

ErrorPtr Engine::capture(const Step& step, Stream stream) {
  Entered entered(*backend);
  std::vector<std::byte> params(step.params.size());
  Status status = backend->launch(stream, resolve(step, params.data()));
  return status == kOk ? nullptr : explain(step, status);
}

// A launch in debug mode. One that wrote to a guard becomes its command's outcome.
Status Engine::run_guarded(Item item, Stream stream) {
  GuardChecker& checker = guard_checker_ ? *guard_checker_ : guard_checker_.emplace(heap);
  ran_guarded_ = true;
  Status status = checker.fill(*item.step, stream);
  if (status == kOk) status = run(item, stream);
  if (status != kOk) return status;
  return checker.check(
      *item.step, stream, [this] { return abandoned_.load(); }, &item.command->outcome);
}

// Returns only a fault. With no event to tell when the stream's work ends, it waits for that here.
Status Engine::mark(Stream stream, Event* out) {
  Status status = completions_.take_event(false, out);
  if (status == kOk) status = backend->record(*out, stream);
  if (status == kOk) return kOk;
  completions_.recycle(std::exchange(*out, nullptr), false);
  if (!is_sticky(status)) status = backend->synchronize(stream);
  return is_sticky(status) ? status : kOk;
}

Status Engine::transfer(Item item, Stream stream) {
  Command& command = *item.command;
  const Step& step = *item.step;
  std::byte* pinned = step.staged.get();
  // A landing reaches the array only as its command ends, too late for a kernel that is given it.
  if (!pinned && options.is_host) {
    if (step.count <= Arena::kLargestPiece) pinned = step.host;
  } else if (!pinned && step.kind == Step::kDownload) {
    if (Arena::Piece piece = arena_->take(step.count)) {
      pinned = piece.get();
      command.extended().landings.push_back({std::move(piece), &step});
    }
  }
  if (!pinned && backend->is_pinned(step.host, step.count)) pinned = step.host;
  if (!pinned) return transfer_in_chunks(item, stream);
  Address to = step.uses[0].address(), from = address_of(pinned);
  if (step.kind == Step::kDownload) std::swap(to, from);
  return backend->copy(stream, to, from, step.count);
}

// Two streams take turns, each with pinned memory of its own: while one's chunk crosses the bus,
// the CPU copies the other's. It is all in stream order, so the issuer waits for none of it.
Status Engine::transfer_in_chunks(Item item, Stream stream) {
  const Step& step = *item.step;
  bool up = step.kind == Step::kUpload;
  int first = up ? Streams::kUploads : Streams::kDownloads;
  Status status = kOk;
  auto then = [&](auto action) { status = status ? status : action(); };
  for (int number : {first, first + 1}) {
    void*& pinned = chunk_memory_[number - Streams::kUploads];
    then([&] { return pinned ? kOk : backend->allocate_pinned(kChunkBytes, &pinned); });
    then([&] { return streams_.open(number); });
    then([&] { return streams_.bridge(streams_.handle(number), stream); });
  }
  if (status != kOk) return status;

  std::size_t chunk = std::clamp<std::size_t>(step.count / 8 / 4096 * 4096, 1 << 20, kChunkBytes);
  for (std::size_t start = 0; start < step.count && status == kOk; start += chunk) {
    int number = first + start / chunk % 2;
    Stream turn = streams_.handle(number);
    void* pinned = chunk_memory_[number - Streams::kUploads];
    std::size_t bytes = std::min(chunk, step.count - start);
    Address device = step.uses[0].address() + start;
    std::byte* host = step.host + start;
    Chunk& part = item.command->extended().chunks.emplace_back(
        up ? Chunk{&copiers_, pinned, host, bytes, false}
           : Chunk{&copiers_, host, pinned, bytes, true});
    if (!up) then([&] { return backend->copy(turn, address_of(pinned), device, bytes); });
    then([&] { return backend->call(turn, Chunk::run, &part); });
    if (up) then([&] { return backend->copy(turn, device, address_of(pinned), bytes); });
  }
  // Also after an error: the command must not end while its earlier chunks are running.
  for (int number : {first, first + 1}) {
    Status joined = streams_.bridge(stream, streams_.handle(number));
    then([&] { return joined; });
  }
  return status;
}

Status Engine::start_timing(Command& command, Stream stream) {
  Command::Extras& extras = *command.extras;
  if (tracing() && (!epoch_ || now() - epoch_->time > kEpochLife)) {
    Event event = nullptr;
    Status status = streams_.open(Streams::kClock);
    if (status == kOk) status = completions_.take_event(true, &event);
    Nanos passed = now();
    if (status == kOk) status = backend->record(event, streams_.handle(Streams::kClock));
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
  return status ? status : backend->record(extras.start, stream);
}

ErrorPtr Engine::explain_allocation(const Step& step, Status status) {
  if (status != kOutOfMemory) return explain(step, status);
  return make_error(
      "OutOfMemoryError",
      {options.device + " has no room for " + std::to_string(step.uses[0].block->bytes) +
       " bytes; this library holds " + std::to_string(heap->live_bytes()) +
       " there. Drop or free buffers, or work in smaller pieces."});
}

ErrorPtr Engine::explain(const Step& step, Status status) {
  std::string text =
      options.device + " refused " +
      (step.kernel ? std::string("a launch of ") + step.kernel->name : "a copy or fill") + ": " +
      backend->describe(status) + ".";
  if (status == kOutOfMemory) return make_error("OutOfMemoryError", {text});
  return make_error("LaunchError", {text, "E1020"});
}

}  // namespace ga
