#include "block.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdio>

#include "actors/native/sync.h"
#include "crash_report.h"

namespace ga::host {
namespace {

template <class Visit>
void for_each_lane(unsigned lanes, Visit visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(static_cast<unsigned>(std::countr_zero(lanes)));
}

std::string coordinates(unsigned x, unsigned y, unsigned z) {
  return '[' + std::to_string(x) + "," + std::to_string(y) + "," + std::to_string(z) + "]";
}

}  // namespace

BlockRunner::BlockRunner() : Block{} {
  barrier = on_barrier;
  exchange = on_exchange;
  yield = on_yield;
  fail = on_fail;
  now = []() -> long long { return ga::now(); };
  sleep_until = [](long long deadline) {
    std::this_thread::sleep_for(std::chrono::nanoseconds(deadline - ga::now()));
  };
  // Unbuffered, so that the text is out when the launch is done and a fork cannot repeat it.
  print = [](const char* format, va_list values) {
    return vdprintf(STDOUT_FILENO, format, values);
  };
}

GA_ON_FIBRE inline unsigned BlockRunner::current() const {
  return resumed_ == 0 ? started - 1 : ready_.items[resumed_ - 1];
}

GA_ON_FIBRE inline FibreContext* BlockRunner::successor() {
  if (resumed_ == ready_.size) return &home_;
  return &threads_[ready_.items[resumed_++]].context;
}

GA_ON_FIBRE void BlockRunner::fibre_main(void* runner) {
  auto& self = *static_cast<BlockRunner*>(runner);
  self.entry_(&self);
  ga_switch_context(&self.spent_, self.successor());
}

GA_ON_FIBRE unsigned BlockRunner::on_barrier(Block* block, bool vote, bool whole_grid) {
  auto& self = *static_cast<BlockRunner*>(block);
  const unsigned thread = self.current();
  self.at_barrier_.items[self.at_barrier_.size++] = thread;
  self.votes_ += vote;
  self.grid_barrier_ |= whole_grid;
  ga_switch_context(&self.threads_[thread].context, self.successor());
  return self.last_votes_;
}

GA_ON_FIBRE void BlockRunner::on_exchange(Block* block, Exchange* request) {
  auto& self = *static_cast<BlockRunner*>(block);
  const unsigned thread = self.current();
  self.threads_[thread].exchange = request;
  self.exchanging_[thread / kWarpSize] |= 1u << thread % kWarpSize;
  ++self.exchangers_;
  ga_switch_context(&self.threads_[thread].context, self.successor());
}

GA_ON_FIBRE void BlockRunner::on_yield(Block* block) {
  auto& self = *static_cast<BlockRunner*>(block);
  const unsigned thread = self.current();
  self.yielded_.items[self.yielded_.size++] = thread;
  ga_switch_context(&self.threads_[thread].context, self.successor());
}

GA_ON_FIBRE void BlockRunner::on_fail(Block* block, const Failure* failure) {
  auto& self = *static_cast<BlockRunner*>(block);
  self.failure_ = failure;
  ga_switch_context(&self.spent_, &self.home_);
}

void BlockRunner::run(Grid& launch, std::uint64_t block_number) {
  reset(launch, block_number);
  const RunningBlock running(launch.kernel.name.c_str(), *this);
  if (!start_threads(launch)) return;
  while (!failure_ && plan_round(launch)) ga_switch_context(&home_, successor());
  if (!failure_) return;
  if (!failure_->file) {
    const std::string limit = std::to_string(kMaxLocalBytes / 1024) + " KiB";
    return report(launch, kLaunchFailed,
                  "stack overflow: locals, recursion or alloca need more than a thread's " + limit,
                  true);
  }
  const std::string place = std::string(failure_->file) + ":" + std::to_string(failure_->line);
  if (failure_->expression) {
    report(launch, kAssert, place + ": assertion `" + failure_->expression + "` failed", true);
  } else {
    report(launch, kLaunchFailed, place + ": trap", true);
  }
}

void BlockRunner::reset(const Grid& launch, std::uint64_t block_number) {
  const Geometry& geometry = launch.geometry;
  entry_ = launch.kernel.entry.run;
  params = reinterpret_cast<const unsigned char*>(launch.params);
  offsets = launch.offsets;
  for (int axis = 0; axis < 3; ++axis) {
    size[axis] = geometry.block[axis];
    grid[axis] = geometry.grid[axis];
    next[axis] = 0;
    if (block_number < grid[axis]) {
      index[axis] = std::exchange(block_number, 0);
    } else {
      index[axis] = block_number % grid[axis];
      block_number /= grid[axis];
    }
  }
  cooperative = launch.barrier != nullptr;
  threads = volume(geometry.block);
  started = resumed_ = votes_ = ready_.size = at_barrier_.size = yielded_.size = 0;
  if (std::exchange(exchangers_, 0) != 0) std::ranges::fill(exchanging_, 0);
  grid_barrier_ = false;
  failure_ = nullptr;
}

// The first round.
bool BlockRunner::start_threads(Grid& launch) {
  for (unsigned fibre = 0; started < threads && !failure_; ++fibre) {
    std::byte* stack = stacks_.at(fibre);
    if (!stack) {
      report(launch, kLaunchFailed, "no memory for the threads' stacks", false);
      return false;
    }
    prepare(fresh_, stack, fibre_main, this);
    ga_switch_context(&home_, &fresh_);
  }
  return true;
}

// Fills `ready_`. False when the block is over.
bool BlockRunner::plan_round(Grid& launch) {
  if (at_barrier_.size + yielded_.size + exchangers_ == 0 || launch.abandoned()) return false;
  ready_.size = resumed_ = 0;
  const auto release = [&](Queue& queue) {
    std::copy_n(queue.items, queue.size, ready_.items + ready_.size);
    ready_.size += std::exchange(queue.size, 0);
  };

  if (exchangers_ == 0 && yielded_.size == 0) {
    if (std::exchange(grid_barrier_, false)) {
      launch.barrier->arrive_and_wait();
      if (launch.abandoned()) return false;
    }
    last_votes_ = std::exchange(votes_, 0);
    release(at_barrier_);
    return true;
  }

  if (exchangers_ != 0) {
    unsigned elsewhere[kWarps] = {};
    for (const Queue* queue : {&at_barrier_, &yielded_}) {
      for (const unsigned thread : std::span(queue->items, queue->size)) {
        elsewhere[thread / kWarpSize] |= 1u << thread % kWarpSize;
      }
    }
    for (unsigned warp = 0; warp * kWarpSize < threads; ++warp) release_warp(warp, elsewhere[warp]);
  }
  if (yielded_.size != 0) {
    // They may be spinning on another block, whose OS thread needs a core.
    std::this_thread::yield();
    release(yielded_);
  }
  if (ready_.size == 0) {
    report(launch, kLaunchFailed,
           "deadlock: a warp operation waits for a lane in its mask that is at __syncthreads() "
           "or at a warp operation with another mask",
           false);
  }
  return ready_.size != 0;
}

// Completes each exchange that all its living lanes have reached.
void BlockRunner::release_warp(unsigned warp, unsigned elsewhere) {
  const Thread* lanes = &threads_[warp * kWarpSize];
  const unsigned alive = exchanging_[warp] | elsewhere;
  for (unsigned left = exchanging_[warp]; left != 0;) {
    const Exchange& first = *lanes[std::countr_zero(left)].exchange;
    unsigned group = 0;
    for_each_lane(left, [&](unsigned lane) {
      const Exchange& other = *lanes[lane].exchange;
      if (other.mask == first.mask && (first.mask != 0 || other.source == first.source)) {
        group |= 1u << lane;
      }
    });
    left &= ~group;
    if ((first.mask & alive & ~group) == 0) deliver(warp, group);
  }
}

void BlockRunner::deliver(unsigned warp, unsigned group) {
  const Thread* lanes = &threads_[warp * kWarpSize];
  unsigned long long values[kWarpSize] = {};
  unsigned ballot = 0;
  for_each_lane(group, [&](unsigned lane) {
    values[lane] = lanes[lane].exchange->value;
    if (values[lane] != 0) ballot |= 1u << lane;
  });
  for_each_lane(group, [&](unsigned lane) {
    Exchange& request = *lanes[lane].exchange;
    const unsigned source = request.source % kWarpSize;
    request.result = values[group >> source & 1 ? source : lane];
    request.present = group;
    request.ballot = ballot;
    if (request.all) std::ranges::copy(values, request.all);
    ready_.items[ready_.size++] = warp * kWarpSize + lane;
  });
  exchanging_[warp] &= ~group;
  exchangers_ -= std::popcount(group);
}

void BlockRunner::report(Grid& launch, Status status, const std::string& what, bool name_thread) {
  std::string cause =
      what + " in " + launch.kernel.name + ", block " + coordinates(index[0], index[1], index[2]);
  if (name_thread) {
    const unsigned n = current();
    cause += ", thread " + coordinates(n % size[0], n / size[0] % size[1], n / size[0] / size[1]);
  }
  launch.device_status.raise(status, std::move(cause));
}

}  // namespace ga::host
