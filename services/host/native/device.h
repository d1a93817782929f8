// The backend table of one host device.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "actors/native/threads.h"
#include "allocations.h"
#include "stream.h"

namespace ga::host {

// Shared by Python and the engine. It has threads only while it has streams. Inherited over a
// fork, it refuses every call and is never destroyed.
class Device final : public Backend, public std::enable_shared_from_this<Device> {
 public:
  static std::shared_ptr<Device> create(unsigned cores, std::size_t memory);

  Status enter() override { return origin_.inherited() ? kInherited : kOk; }
  void leave() override {}

  Status create_stream(StreamOptions, Stream* out) override;
  void destroy_stream(Stream) override;
  Status wait(Stream, Event) override;

  Status create_event(bool timed, Event* out) override;
  void destroy_event(Event) override;
  Status record(Event, Stream) override;
  Status query(Event) override;
  Status elapsed(Event start, Event end, double* seconds) override;
  bool notify_with(std::function<void()> wake) override;

  Status allocate(std::size_t bytes, Address* out) override;
  void free(Address) override;
  Status allocate_pinned(std::size_t bytes, void** out) override;
  void free_pinned(void*) override;
  bool is_pinned(const void*, std::size_t bytes) override;

  Status copy(Stream, Address to, Address from, std::size_t bytes) override;
  Status fill(Stream, Address to, const void* pattern, std::size_t width,
              std::size_t count) override;
  Status call(Stream, void (*function)(void*), void* argument) override;

  Status launch(Stream stream, const Launch& one) override { return launch_one(stream, one, {}); }
  Status launch_chain(Stream, std::span<const Launch>) override;
  Status launch_loop(Stream stream, const Launch& body, const Loop& loop) override {
    return launch_one(stream, body, loop);
  }

  std::string describe(Status) override;

  // A library lives until it is unloaded or the device goes.
  Library& load(std::string_view code);
  void unload(const Library*);
  unsigned resident_blocks() const;

  void pause() { device_status_.pause(); }
  void resume() {
    if (!origin_.inherited()) device_status_.resume();
  }
  void cap_memory(std::size_t bytes);
  void inject_fault(std::string message);
  void fail_next_launch() { refuse_launch_ = true; }

 private:
  static constexpr Status kInherited = 3;  // CUDA's "not initialized", as it says after a fork.
  static constexpr Status kTooManyBlocks = 720;

  Device(unsigned cores, std::size_t memory) : cores_(cores), memory_(memory), pinned_(memory) {}

  Status health() const { return origin_.inherited() ? kInherited : device_status_.fault(); }
  Status check(const Launch&) const;
  Status launch_one(Stream, const Launch&, std::optional<Loop>);
  template <class Owner>
  void dispose(Owner);

  const ForkMark origin_;
  const unsigned cores_;
  DeviceStatus device_status_;
  Allocations memory_, pinned_;
  std::atomic<bool> refuse_launch_{false};

  // Guards the rest, which is destroyed last to first: the streams stop before what they use goes.
  std::mutex mutex_;
  std::vector<std::unique_ptr<Library>> libraries_;
  std::vector<std::shared_ptr<void>> condemned_;
  std::unique_ptr<BlockWorkers> workers_;
  unsigned stream_threads_ = 0;
  std::vector<std::unique_ptr<HostStream>> streams_;
};

}  // namespace ga::host
