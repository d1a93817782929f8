#include "block_workers.h"

#include <algorithm>
#include <exception>
#include <system_error>

#include "actors/native/sync.h"
#include "actors/native/threads.h"

namespace ga::host {

// A grid shorter than this is over before a sleeping thread could be of use.
constexpr float kWorthSharingNanoseconds = 50'000;

BlockWorkers::BlockWorkers(unsigned cores) : cores_(cores) {
  threads_.reserve(cores);
  try {
    while (threads_.size() + 1 < cores) {
      threads_.push_back(start_thread("ga-host-worker", [this] { help(); }));
    }
  } catch (const std::system_error&) {
    // Grids still run with fewer helpers, or none.
  }
}

BlockWorkers::~BlockWorkers() {
  {
    std::lock_guard lock(mutex_);
    closing_ = true;
  }
  posted_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void BlockWorkers::run(Grid& grid, BlockRunner& runner) {
  if (grid.blocks == 1) return runner.run(grid, 0);
  auto& estimate = grid.kernel.block_nanoseconds;
  if (estimate.load(std::memory_order_relaxed) * grid.blocks >= kWorthSharingNanoseconds) {
    return share(grid, runner);
  }
  // The estimate may be wrong for these arguments, so look at the clock now and then.
  const long long start = now();
  for (std::uint64_t done = 0; done < grid.blocks && !grid.abandoned();) {
    runner.run(grid, done++);
    if (done != grid.blocks && done != 1 && done % 16 != 0) continue;
    const float spent = now() - start;
    estimate.store(spent / done, std::memory_order_relaxed);
    if (spent >= kWorthSharingNanoseconds && done < grid.blocks) {
      grid.claimed = done;
      return share(grid, runner);
    }
  }
}

void BlockWorkers::share(Grid& grid, BlockRunner& runner) {
  std::unique_lock lock(mutex_);
  grids_.push_back(&grid);
  lock.unlock();
  const auto wanted = std::min<std::uint64_t>(grid.blocks - 1, threads_.size());
  for (std::uint64_t i = 0; i < wanted; ++i) posted_.notify_one();

  const long long start = now();
  if (const std::uint64_t done = run_blocks(grid, runner)) {
    const float spent = now() - start;
    grid.kernel.block_nanoseconds.store(spent / done, std::memory_order_relaxed);
  }

  lock.lock();
  std::erase(grids_, &grid);
  left_.wait(lock, [&] { return grid.helpers == 0; });
}

// Blocks are claimed in order, so one that waits for an earlier one always makes progress.
std::uint64_t BlockWorkers::run_blocks(Grid& grid, BlockRunner& runner) {
  const auto batch = std::clamp<std::uint64_t>(grid.blocks / (16 * cores_), 1, 64);
  for (std::uint64_t done = 0;;) {
    const std::uint64_t first = grid.claimed.fetch_add(batch, std::memory_order_relaxed);
    for (std::uint64_t block = first; block < first + batch; ++block, ++done) {
      if (block >= grid.blocks || grid.abandoned()) return done;
      runner.run(grid, block);
    }
  }
}

void BlockWorkers::help() {
  const auto runner = std::make_unique<BlockRunner>();
  std::unique_lock lock(mutex_);
  for (;;) {
    posted_.wait(lock, [&] { return closing_ || !grids_.empty(); });
    if (closing_) return;
    Grid& grid = *grids_.front();
    ++grid.helpers;
    lock.unlock();
    run_blocks(grid, *runner);
    lock.lock();
    std::erase(grids_, &grid);
    if (--grid.helpers == 0) left_.notify_all();
  }
}

void run_cooperatively(Grid& grid, BlockRunner& runner,
                       std::vector<std::unique_ptr<BlockRunner>>& spares) {
  std::barrier<> barrier(grid.blocks);
  grid.barrier = &barrier;
  std::vector<std::thread> threads;
  threads.reserve(grid.blocks);
  try {
    for (std::uint64_t block = 1; block < grid.blocks; ++block) {
      if (spares.size() < block) spares.push_back(std::make_unique<BlockRunner>());
      BlockRunner* spare = spares[block - 1].get();
      threads.push_back(start_thread("ga-host-block", [&grid, &barrier, spare, block] {
        spare->run(grid, block);
        barrier.arrive_and_drop();
      }));
    }
    runner.run(grid, 0);
  } catch (const std::exception& error) {
    grid.device_status.raise(kLaunchFailed, "could not start a thread for each block of " +
                                                demangle(grid.kernel.entry.symbol) + ": " +
                                                error.what());
  }
  // The first block, and any that got no thread.
  for (auto left = grid.blocks - threads.size(); left != 0; --left) barrier.arrive_and_drop();
  for (std::thread& thread : threads) thread.join();
  grid.barrier = nullptr;
}

}  // namespace ga::host
