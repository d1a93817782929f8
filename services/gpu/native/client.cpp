#include "client.h"

namespace ga {

BlockOwner::~BlockOwner() {
  end();
  if (!block->heap->origin.inherited()) block->forget();
}

void BlockOwner::end() {
  Ref<Block> hold = block->end_ownership();
  // A launch that is queued or running may reach this memory by a pointer that holds nothing.
  if (hold && block->heap->untracked_steps.load() > 0) release_later(std::move(hold));
}

void BlockOwner::release_later(Ref<Block> hold, std::vector<Stream> foreign, PyObject* keep) const {
  static const ServiceState always_open;
  auto command = Ref<Command>::adopt(new Command);
  if (!foreign.empty()) command->extended().foreign = std::move(foreign);
  command->keep(keep);
  command->only.kind = Step::kFree;
  command->only.uses.reset(1);
  command->only.uses[0].block = std::move(hold);
  command->name_after_steps();
  if (block->heap->origin.inherited()) return;
  auto mailbox = mailbox_.lock();
  if (!mailbox || mailbox->post(*command, always_open, {.bounded = false}) != Mailbox::kAccepted) {
    command->reject(nullptr);
  }
}

namespace {

// PyTorch's current stream on this thread. Null if that is the default, or PyTorch is not in use.
Stream torch_stream(int ordinal) {
  static PyObject* const module_name = PyUnicode_InternFromString("torch._C");
  static std::atomic<PyObject*> known{nullptr};
  PyObject* getter = known.load();
  if (!getter) {
    if (PyDict_Contains(PyImport_GetModuleDict(), module_name) != 1) return nullptr;
    nb::object module = nb::steal(PyImport_GetModule(module_name));
    if (!module) return PyErr_Clear(), nullptr;
    // A build for the CPU has none.
    known.store(getter =
                    nb::getattr(module, "_cuda_getCurrentRawStream", nb::none()).release().ptr());
  }
  if (getter == Py_None) return nullptr;
  nb::object handle = nb::steal(PyObject_CallOneArg(getter, nb::int_(ordinal).ptr()));
  if (!handle) return PyErr_Clear(), nullptr;
  return PyLong_AsVoidPtr(handle.ptr());
}

}  // namespace

bool Client::check_not_capturing(const Command& command) {
  if (command[0].kind == Step::kAllocate) return true;  // No graph is expected to repeat that.
  bool writes = false;
  for (std::size_t i = 0; i < command.size() && !writes; ++i) {
    writes = command[i].code || command[i].kind == Step::kCopy || command[i].kind == Step::kFill;
  }
  auto is_capturing = [this](Stream stream) {
    return stream && engine->backend->is_capturing(stream);
  };
  bool in_service = serving == reinterpret_cast<std::uintptr_t>(engine.get());
  if (!(writes && is_capturing(torch_stream(ordinal))) &&
      !(in_service && command[0].uses.size() + writes &&
        is_capturing(engine->opened_service_stream())) &&
      !(command.extras && std::ranges::any_of(command.extras->foreign, is_capturing))) {
    return true;
  }
  nb::object error = nb::module_::import_("gpuactors.actors")
                         .attr("LaunchError")(
                             "this thread is capturing a CUDA graph, which would not include this "
                             "work. Send it before or "
                             "after the capture, or make a graph of your own with gpu.record.",
                             "E1025");
  PyErr_SetObject(error.type().ptr(), error.ptr());
  return false;
}

PyObject* Client::send(Ref<Command> owned, PyTypeObject* type) {
  Command& command = *owned;
  command.name_after_steps();
  if (on_gpu && !engine->heap->origin.inherited() && !check_not_capturing(command)) return nullptr;
  if (on_gpu) command.set(CallState::kOnGpu);
  if (engine->tracing()) command.sent_at = now();
  PyObject* call = make_call(type, std::move(owned), runner.ptr());
  if (!call) return nullptr;
  if (queues && !mailbox->is_runner() && mailbox->post(command, *state, {}) == Mailbox::kAccepted) {
    return call;
  }
  if (PyObject* none = or_park([&] { return PyObject_CallOneArg(send_slowly.ptr(), call); })) {
    Py_DECREF(none);
    return call;
  }
  // The exception may be kept, and its frames hold the call. Unless it was queued after all, by a
  // wait for room that ended just as it was interrupted, let its memory go.
  if (!command.state && !command.has(CallState::kIssued)) {
    command.reject(make_error("CancelledError", {"the command was never sent"}));
  }
  Py_DECREF(call);
  return nullptr;
}

}  // namespace ga
