#include "client.h"

namespace ga {

Lease::~Lease() {
  end();
  if (!block->heap->origin.inherited()) block->forget();
}

void Lease::end() {
  Ref<Block> hold = block->end_lease();
  // A launch that is queued or running may reach this memory by a pointer that holds nothing.
  if (hold && block->heap->untracked_steps.load() > 0) release_later(std::move(hold));
}

void Lease::release_later(Ref<Block> hold, std::vector<Stream> foreign, PyObject* keep) const {
  static const Port always_open;
  auto command = Ref<Command>::adopt(new Command);
  if (!foreign.empty()) command->extended().foreign = std::move(foreign);
  command->keep(keep);
  command->only.kind = Step::kFree;
  command->only.uses.reset(1);
  command->only.uses[0].block = std::move(hold);
  if (auto mailbox = mailbox_.lock()) mailbox->post(*command, always_open, {.bounded = false});
}

PyObject* Client::send(Ref<Command> owned, PyTypeObject* type) {
  Command& command = *owned;
  if (on_gpu) command.set(Ticket::kOnGpu);
  if (engine->tracing()) command.sent_at = now();
  if (thread_local unsigned sent = 0; ++sent % 16 == 0 && engine->follows()) {
    command.cpu = sched_getcpu();
  }
  PyObject* call = make_outcome(type, std::move(owned), runner.ptr());
  if (!call) return nullptr;
  if (queues && !mailbox->is_runner() && mailbox->post(command, *port, {}) == Mailbox::kAccepted) {
    return call;
  }
  if (PyObject* none = or_park([&] { return PyObject_CallOneArg(send_slowly.ptr(), call); })) {
    Py_DECREF(none);
    return call;
  }
  // The exception may be kept, and its frames hold the call. Unless it was queued after all, by a
  // wait for room that ended just as it was interrupted, let its memory go.
  if (!command.port && !command.has(Ticket::kIssued)) {
    command.reject(make_failure("CancelledError", {"the command was never sent"}));
  }
  Py_DECREF(call);
  return nullptr;
}

}  // namespace ga
