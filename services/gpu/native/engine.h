// Issues commands to one device, in the order given. It never touches Python.
//
// On the channel kind the runner feeds it; on the lock kinds, the callers. Lock order: the issue
// lock, then the flight's, then the heap's.
#pragma once

#include <optional>

#include "streams.h"

namespace ga {

class Engine final : public CommandSink {
 public:
  enum Policy { kPerThread, kRoundRobin, kSingle };
  struct Options {
    std::string device;
    std::size_t memory;
    Policy policy;
    int streams;
    bool chains;  // Whether a backlog of launches goes out as one graph.
  };
  struct Unobserved {
    std::uint64_t sender;
    Nanos when;
    ErrorPtr failure;
  };

  Engine(std::shared_ptr<Backend>, Ref<CallState> fault_call, Options);
  ~Engine() override { completions_.stop(); }
  Status start();
  // By the server's owner, once idle or lost. Later commands are refused.
  void close();
  // Ends all calls now. The device may still be running, so nothing is ever freed.
  void abandon(ErrorPtr);

  void execute(std::span<Ref<Message>>, bool backlog) override;
  bool poll() override;
  bool needs_polling() override { return !completions_.is_told() && !completions_.idle(); }
  void rest() override;

  // Issues a command from the calling thread. False if it must first wait for earlier work.
  bool try_issue(Command&);
  void await_progress(Nanos longest, std::size_t commands_seen);
  Status service_stream(Stream* out);
  // Null until a service has asked for it.
  Stream opened_service_stream() const { return service_stream_.load(); }
  // Waits for other libraries' streams, as `Backend::synchronize`. A fault there is the device's.
  void await_foreign(std::span<const Stream>);
  void skip_waits();

  std::vector<Unobserved> unobserved();
  std::size_t forgotten_failures() const { return forgotten_.load(); }
  void trace(std::size_t limit);
  bool tracing() const { return tracing_.load(std::memory_order_relaxed); }

  CompletionTracker& completions() { return completions_; }
  std::uint64_t launches() const { return launches_.load(); }
  std::uint64_t chained_launches() const { return chained_.load(); }
  std::uint64_t issued() const { return issued_.load(); }

  const Options options;
  const std::shared_ptr<Backend> backend;

 private:
  CompletionTracker completions_;

 public:
  const std::shared_ptr<Heap> heap;
  std::shared_ptr<Arena> arena();

 private:
  std::size_t issue_some(std::span<Ref<Message>>, bool lazily);
  std::size_t issue_chain(std::span<Ref<Message>>);
  bool launch_chain(int stream, std::span<const Step* const>);
  bool issue(Command&);
  bool allocate(Command&);
  Status run_steps(Command&, std::size_t* done);
  Status run(Command&, const Step&);
  Status transfer(Command&, const Step&);
  Status transfer_in_chunks(Command&, const Step&);
  Status start_timing(Command&);
  Launch resolve(const Step&, std::byte* params);
  int stream_for(Command&);
  bool admit(Command&, const Step&);
  void fail(Command&, std::size_t from_step, ErrorPtr);
  ErrorPtr explain(const Step&, Status);
  void count(std::atomic<std::uint64_t>& counter, std::size_t n) {
    counter.store(counter.load(std::memory_order_relaxed) + n, std::memory_order_release);
  }

  void attend();

  // The runner's own.
  std::optional<Entered> attending_;

  std::atomic<Stream> service_stream_{nullptr};
  std::atomic<bool> tracing_{false}, abandoned_{false};

  // Under the issue lock.
  alignas(kCacheLine) Streams streams_;
  bool closed_ = false;
  unsigned turn_ = 0;
  std::size_t stuck_bytes_ =
      0;  // Doomed, but held by a graph or the like: waiting won't free them.
  std::vector<std::byte> params_;
  std::vector<Launch> chain_;
  std::vector<const Step*> chain_steps_;
  void* slots_[4] = {};  // Pinned memory for each copy stream's chunks.
  Copiers copiers_;
  std::shared_ptr<Epoch> epoch_;
  std::atomic<std::uint64_t> issued_{0}, launches_{0}, chained_{0};

  Mutex mutex_;  // For the rest.
  std::shared_ptr<Arena> arena_;
  std::deque<Unobserved> failures_;
  std::atomic<std::size_t> forgotten_{0};
};

}  // namespace ga
