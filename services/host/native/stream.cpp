#include "stream.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "actors/native/sync.h"
#include "actors/native/threads.h"

namespace ga::host {
namespace {

// How long an idle stream looks for work before it sleeps. Waking it costs the sender a system
// call, which is several times the cost of a small launch.
constexpr long long kLingerNanoseconds = 20'000;
// A cooperative grid's stacks can take hundreds of megabytes, which an idle stream gives back.
constexpr std::chrono::seconds kKeepSpareRunners{1};

template <class T>
std::size_t append(std::vector<T>& store, std::span<const T> items) {
  store.insert(store.end(), items.begin(), items.end());
  return store.size() - items.size();
}

}  // namespace

HostStream::HostStream(DeviceStatus& device_status, BlockWorkers& workers)
    : device_status_(device_status),
      workers_(workers),
      thread_(start_thread("ga-host-stream", [this] { serve(); })) {}

HostStream::~HostStream() {
  post([&](Batch&) { closing_ = true; });
  device_status_.wake_waiters();
  thread_.join();
}

template <class Add>
void HostStream::post(Add add) {
  std::unique_lock lock(mutex_);
  add(queued_);
  has_work_.store(true, std::memory_order_relaxed);
  const bool wake = std::exchange(sleeping_, false);
  lock.unlock();
  if (wake) posted_.notify_one();
}

void HostStream::add(Command command) {
  post([&](Batch& batch) { batch.commands.push_back(std::move(command)); });
}

void HostStream::fill(Address to, std::span<const std::byte> pattern, std::size_t count) {
  post([&](Batch& batch) {
    batch.commands.emplace_back(Fill{to, append(batch.bytes, pattern), pattern.size(), count});
  });
}

void HostStream::launch(std::span<const Launch> launches, std::optional<Loop> loop) {
  post([&](Batch& batch) {
    for (const Launch& launch : launches) {
      if (const Move* move = launch.move) {
        const std::size_t width = std::gcd(move->bytes, sizeof move->pattern);
        batch.commands.push_back(
            move->from ? Command(Copy{move->to, move->from, move->bytes})
                       : Fill{move->to, append<std::byte>(batch.bytes, {move->pattern, width}),
                              width, move->bytes / width});
        continue;
      }
      batch.commands.emplace_back(Run{static_cast<Kernel*>(launch.function), launch.geometry,
                                      append(batch.bytes, launch.params),
                                      append(batch.offsets, launch.offsets), loop});
    }
  });
}

void HostStream::serve() {
  while (take_batch()) {
    for (const Command& command : running_.commands) {
      device_status_.await([&] { return !device_status_.paused() || abandoned(); });
      // A closing stream still passes its marks, or the streams that wait for them would hang.
      if (!abandoned() || std::holds_alternative<Record>(command)) {
        std::visit([&](const auto& work) { execute(work); }, command);
      }
    }
    running_.commands.clear();
    running_.bytes.clear();
    running_.offsets.clear();
  }
}

// False once the stream is closing and empty.
bool HostStream::take_batch() {
  // On one core, lingering only takes time from the sender.
  if (workers_.cores() > 1 && !has_work_.load(std::memory_order_relaxed)) {
    const long long deadline = now() + kLingerNanoseconds;
    while (!has_work_.load(std::memory_order_relaxed) && now() < deadline) {
      std::this_thread::yield();
    }
  }
  std::unique_lock lock(mutex_);
  while (queued_.commands.empty()) {
    if (closing_) return false;
    sleeping_ = true;
    if (spare_runners_.empty()) {
      posted_.wait(lock);
    } else if (posted_.wait_for(lock, kKeepSpareRunners) == std::cv_status::timeout) {
      lock.unlock();
      spare_runners_.clear();
      lock.lock();
    }
  }
  has_work_.store(false, std::memory_order_relaxed);
  std::swap(queued_, running_);
  return true;
}

void HostStream::execute(const Record& record) {
  if (device_status_.fault() != kOk) return;
  record.mark->time = now();
  record.mark->reached = true;
  device_status_.wake_waiters_and_engine();
}

void HostStream::execute(const Wait& wait) {
  device_status_.await([&] { return wait.mark->reached || abandoned(); });
}

void HostStream::execute(const Copy& copy) {
  std::memcpy(reinterpret_cast<void*>(copy.to), reinterpret_cast<void*>(copy.from), copy.bytes);
}

void HostStream::execute(const Fill& fill) {
  auto* to = reinterpret_cast<std::byte*>(fill.to);
  const std::span pattern(running_.bytes.data() + fill.pattern, fill.width);
  const std::size_t total = fill.width * fill.count;
  if (std::ranges::all_of(pattern, [&](std::byte b) { return b == pattern[0]; })) {
    std::memset(to, std::to_integer<int>(pattern[0]), total);
    return;
  }
  // Doubles what is written until that would outgrow the cache, then repeats it.
  std::ranges::copy(pattern, to);
  for (std::size_t done = fill.width, step = done; done < total; done += step) {
    if (done <= 32 * 1024) step = done;
    std::memcpy(to + done, to, std::min(step, total - done));
  }
}

void HostStream::execute(const Callback& callback) { callback.function(callback.argument); }

void HostStream::execute(const Run& run) {
  if (!run.loop) return run_grid(run);
  std::uint32_t always_changed = 1;
  auto* flag = run.loop->flag ? reinterpret_cast<std::uint32_t*>(run.loop->flag) : &always_changed;
  std::uint32_t iterations = 0;
  do {
    if (run.loop->flag) *flag = 0;
    run_grid(run);
    if (abandoned()) return;
  } while (++iterations < run.loop->limit && *flag != 0);
  const std::uint32_t report[2] = {iterations, *flag == 0};
  std::memcpy(reinterpret_cast<void*>(run.loop->report), report, sizeof report);
}

void HostStream::run_grid(const Run& run) {
  Grid grid{*run.kernel,
            run.geometry,
            running_.bytes.data() + run.params,
            running_.offsets.data() + run.offsets,
            device_status_,
            closing_};
  if (run.geometry.cooperative) {
    run_cooperatively(grid, runner_, spare_runners_);
  } else {
    workers_.run(grid, runner_);
  }
}

}  // namespace ga::host
