#include "streams.h"

namespace ga {

Streams::Streams(Backend& backend, CompletionTracker& completions, std::shared_ptr<Heap> heap)
    : backend_(backend),
      completions_(completions),
      shared_(new Block(std::move(heap), Block::kForeign, 0, nullptr)),
      shared_hold_(shared_->end_ownership()) {}

Status Streams::open(int stream) {
  Stream& handle = lanes_[stream].handle;
  // Blocking, so that tensors made on PyTorch's or CuPy's default stream are safe to use on it.
  return handle ? kOk : backend_.create_stream(stream == kService, &handle);
}

void Streams::destroy() {
  for (Lane& lane : lanes_) {
    if (lane.handle) backend_.destroy_stream(std::exchange(lane.handle, nullptr));
  }
}

Status Streams::await(int stream, Stamp stamp) {
  std::uint64_t& awaited = lanes_[stream].awaited[stamp.stream];
  if (stamp.stream == stream || awaited >= stamp.step || completions_.finished(stamp)) return kOk;
  if (lanes_[stamp.stream].marked < stamp.step) mark(stamp.stream);
  // Only the issuer records events, so this one is not reused even if it finishes meanwhile.
  auto [event, step] = completions_.marker_after(stamp);
  if (!event || skips_waits) return kOk;
  awaited = step;
  return backend_.wait(lanes_[stream].handle, event);
}

Status Streams::order(int stream, const Step& step) {
  auto each_block = [&](auto visit) {
    if (step.code) visit(*step.code->module, step.code->writes_module);
    if (step.kind == Step::kFree) return;
    for (const Use& use : step.uses) {
      Block& block = *use.block;
      visit(block, use.access != Use::kRead);
      if (block.is_shared()) visit(*shared_, use.access != Use::kRead);
    }
  };

  Status status = kOk;
  auto after = [&](Stamp stamp) { status = status ? status : await(stream, stamp); };
  after(barrier_);
  for (int s = 0; step.untracked && s < kMaxStreams; ++s) after({s, lanes_[s].issued});
  each_block([&](Block& block, bool writes) {
    after(block.written);
    for (std::uint32_t rest = writes ? block.readers : 0; rest; rest &= rest - 1) {
      int s = __builtin_ctz(rest);
      after({s, block.read[s]});
    }
  });

  Stamp stamp{stream, ++lanes_[stream].issued};
  if (status != kOk) return status;
  if (step.untracked) barrier_ = stamp;
  each_block([&](Block& block, bool writes) {
    if (writes) {
      block.written = stamp;
      block.readers = 0;
    } else {
      block.read[stream] = stamp.step;
      block.readers |= 1u << stream;
    }
  });
  return kOk;
}

Status Streams::join(int stream, int other) {
  return stream == other ? kOk : bridge(lanes_[stream].handle, lanes_[other].handle);
}

Status Streams::bridge(Stream waiter, Stream other) {
  if (backend_.is_capturing(waiter) || backend_.is_capturing(other)) return kCapturing;
  Event event = nullptr;
  Status status = completions_.take_event(false, &event);
  if (status == kOk) status = backend_.record(event, other);
  if (status == kOk) status = backend_.wait(waiter, event);
  completions_.recycle(event, false);
  return status;
}

void Streams::adopt(Ref<Command> command) {
  Lane& lane = lanes_[command->stream];
  if (lane.issued == lane.marked) ++lane.issued;
  command->step = lane.issued;
  lane.unmarked.push_back(std::move(command));
}

void Streams::mark(int stream) {
  Lane& lane = lanes_[stream];
  if (lane.marked == lane.issued) return;
  lane.marked = lane.issued;
  Event event = nullptr;
  // Only the service stream is another library's to capture. An event there would join the graph.
  bool captured = stream == kService && backend_.is_capturing(lane.handle);
  Status status = captured ? kCapturing : completions_.take_event(false, &event);
  if (status == kOk) status = backend_.record(event, lane.handle);
  if (status != kOk) {
    completions_.recycle(std::exchange(event, nullptr), false);
    // With no event to tell when this work ends, wait for it here.
    if (!is_sticky(status)) status = backend_.synchronize(lane.handle);
  }
  completions_.add(stream, event, lane.marked, lane.unmarked);
  if (is_sticky(status)) completions_.fault(status);
}

void Streams::latest(std::uint64_t sender, std::uint64_t* steps) {
  mark_all();
  for (int s = 0; s < kMaxStreams; ++s) {
    steps[s] = sender && lanes_[s].issued ? completions_.last_step_of(sender, s) : lanes_[s].issued;
  }
}

void Streams::mark_all() {
  for (int s = 0; s < kMaxStreams; ++s) mark(s);
}

}  // namespace ga
