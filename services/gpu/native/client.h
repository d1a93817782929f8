// The objects that Python holds. All of it needs the GIL, and none of it is seen by the engine.
#pragma once

#include "actors/native/call_base.h"
#include "engine.h"

namespace ga {

// The user's claim on a block, shared by a buffer and its views.
class BlockOwner {
 public:
  BlockOwner(Block* block, std::weak_ptr<Mailbox> mailbox)
      : block(block), mailbox_(std::move(mailbox)) {}
  BlockOwner(const BlockOwner&) = delete;
  ~BlockOwner();

  // Neither blocks nor runs Python, so a finaliser may do it at any moment.
  void end();
  // Likewise. Lets go of a hold once all untracked launches, and the work that is on the `foreign`
  // streams, have ended. Owns `keep` until then.
  void release_later(Ref<Block>, std::vector<Stream> foreign = {}, PyObject* keep = nullptr) const;

  Block* const block;

 private:
  const std::weak_ptr<Mailbox> mailbox_;
};

// The native base of Buffer.
struct View {
  bool overlaps(const View& other) const {
    return owner == other.owner && offset < other.offset + other.bytes &&
           other.offset < offset + bytes;
  }

  std::shared_ptr<BlockOwner> owner;
  std::uint64_t offset;  // In a block that is not owned: the address itself.
  std::size_t bytes;
  int type;  // Python numbers each dtype.
};

// One open device.
struct Client {
  // Wraps the command in a Call and sends it. Null, with an error set, if it was refused.
  PyObject* send(Ref<Command>, PyTypeObject* type);

  // False, with an error set, if this thread is capturing a graph that would miss the command.
  bool check_not_capturing(const Command&);

  std::shared_ptr<Engine> engine;
  std::shared_ptr<Mailbox> mailbox;
  ServiceState* state;
  bool queues;  // False on the lock kinds.
  bool on_gpu;
  nb::object state_owner, runner, call_type, buffer_type;
  nb::object send_slowly;  // Does all that a plain post cannot: run inline, wait, or raise.
  int ordinal;
};

// The engine whose service stream this thread's commands go to, while it runs a GpuService call.
inline thread_local std::uintptr_t serving = 0;

inline std::vector<Stream> streams_of(const std::vector<std::uintptr_t>& handles) {
  std::vector<Stream> streams;
  for (std::uintptr_t handle : handles) streams.push_back(reinterpret_cast<Stream>(handle));
  return streams;
}

void bind_exchange(nb::module_&);
void bind_launcher(nb::module_&);
Ref<LoadedKernel> code_of(nb::handle kernel);

}  // namespace ga
