// The bindings of the GPU service. _native.pyi describes them.
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <cstring>

#include "client.h"

namespace ga {
namespace bindings {

using namespace nb::literals;

struct StepHandle {
  std::shared_ptr<Step> step;
};

struct Pinned {
  ~Pinned() { heap->release_pinned(memory); }
  std::shared_ptr<Heap> heap;
  void* memory;
};

Command& command_of(nb::handle call) {
  Message& message = state_of(call);
  if (!message.native) throw nb::type_error("not a device command");
  return static_cast<Command&>(message);
}

void check(Engine& engine, Status status) {
  if (status == kOutOfMemory) throw std::bad_alloc();
  if (status == kNoThread) {
    nb::object closed = nb::module_::import_("gpuactors.actors").attr("ClosedError");
    PyErr_Format(closed.ptr(), "no thread could be started for %s. Check `ulimit -u` and `-v`.",
                 engine.options.device.c_str());
    throw nb::python_error();
  }
  if (status != kOk) throw std::runtime_error(engine.backend->describe(status));
}

// A contiguous array's memory, which stays where it is while the array lives.
std::byte* data_of(nb::handle array) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_SIMPLE) < 0) throw nb::python_error();
  auto* data = static_cast<std::byte*>(buffer.buf);
  PyBuffer_Release(&buffer);
  return data;
}

// Repeats `attempt` as the device makes progress, without the GIL, until it succeeds or Ctrl-C.
template <class Attempt>
void persist(Engine& engine, Attempt attempt) {
  for (;;) {
    {
      WithoutGil released;
      std::size_t seen = engine.completions().commands();
      if (attempt()) return;
      engine.await_progress(50 * kMilli, seen);
    }
    if (PyErr_CheckSignals() < 0) throw nb::python_error();
  }
}

// Whether the command uses a buffer whose allocation is still in the mailbox.
bool jumps_the_queue(const Command& command) {
  const Block* own = command[0].kind == Step::kAllocate ? command[0].uses[0].block.get() : nullptr;
  for (std::size_t i = 0; i < command.size(); ++i) {
    for (const Use& use : command[i].uses) {
      if (use.block.get() != own && !use.block->ready.load()) return true;
    }
  }
  return false;
}

void bind_view(nb::module_& m) {
  nb::class_<View>(m, "View")
      .def(
          "__init__",
          [](View* self, Client& client, int kind, std::uint64_t address, std::size_t bytes,
             int type, nb::object keep) {
            PyObject* kept = keep.is_none() ? nullptr : keep.release().ptr();
            auto* block = new Block(client.engine->heap, Block::Kind(kind), bytes, kept);
            new (self)
                View{std::make_shared<BlockOwner>(block, client.mailbox), address, bytes, type};
          },
          "client"_a, "kind"_a, "address"_a, "nbytes"_a, "type"_a, "keep"_a.none())
      .def("__init__",
           [](View* self, View& whole, std::uint64_t start, std::size_t bytes, int type) {
             new (self) View{whole.owner, whole.offset + start, bytes, type};
           })
      .def_ro("_offset", &View::offset)
      .def_ro("_nbytes", &View::bytes)
      .def_prop_ro("_base", [](View& self) { return self.owner->block->address.load(); })
      .def_prop_ro("_freed", [](View& self) { return self.owner->block->freed.load(); })
      .def_prop_ro("_exported", [](View& self) { return self.owner->block->exported.load(); })
      .def("_overlaps", &View::overlaps)
      .def_prop_ro("_kind", [](View& self) { return int(self.owner->block->kind); })
      .def("_spare", [](View& self) { self.owner->block->spared.store(true); })
      .def("_free", [](View& self) { self.owner->end(); });
}

void bind_step(nb::module_& m) {
  using Uses = std::vector<std::tuple<View*, std::int32_t, int>>;
  nb::class_<StepHandle>(m, "Step")
      .def(
          "__init__",
          [](StepHandle* self, Client& client, int kind, Uses uses, std::size_t count,
             nb::bytes params, nb::handle host, nb::handle kernel,
             std::array<std::uint32_t, 11> geometry, bool untracked, ErrorHandle* failure) {
            auto step = std::make_shared<Step>();
            step->kind = Step::Kind(kind);
            step->count = count;
            if (!host.is_none()) step->host = data_of(host);
            if (failure) step->failure = failure->failure;
            if (untracked) ++(step->untracked = client.engine->heap)->untracked_steps;
            if (!kernel.is_none()) step->code = code_of(kernel);
            step->geometry = std::bit_cast<Geometry>(geometry);
            step->params.reset(params.size());
            std::memcpy(step->params.begin(), params.data(), params.size());
            step->uses.reset(uses.size());
            for (Use* use = step->uses.begin(); auto [view, parameter, access] : uses) {
              *use = {view->owner->block->try_hold(), view->offset, parameter, Use::Access(access)};
              if (!use++->block) throw nb::key_error("freed");
            }
            if (auto arena = step->kind == Step::kUpload ? client.engine->arena() : nullptr) {
              step->staged = arena->take(count);
              if (step->staged && count) std::memcpy(step->staged.get(), step->host, count);
            }
            new (self) StepHandle{std::move(step)};
          },
          "client"_a, "kind"_a, "uses"_a, "count"_a = 0, "params"_a = nb::bytes("", 0),
          "host"_a = nb::none(), "kernel"_a = nb::none(),
          "geometry"_a = std::array<std::uint32_t, 11>{}, "untracked"_a = false,
          "failure"_a = nb::none())
      .def_prop_ro("staged", [](StepHandle& self) { return bool(self.step->staged); })
      .def_prop_ro("freed", [](StepHandle& self) {
        return std::ranges::any_of(self.step->uses,
                                   [](Use& use) { return use.block->freed.load(); });
      });
}

nb::object post(Client& self, Ref<Command> command, nb::handle type) {
  PyObject* call = self.send(std::move(command), reinterpret_cast<PyTypeObject*>(type.ptr()));
  if (!call) throw nb::python_error();
  return nb::steal(call);
}

nb::object send(Client& self, nb::list steps, nb::object keep, nb::handle issued,
                std::vector<std::uintptr_t> foreign, bool replayed, bool timed, nb::handle type) {
  if (steps.size() == 0) throw nb::value_error("a command needs a step");
  auto command = Ref<Command>::adopt(new Command);
  Command::Extras& extras = command->extended();
  extras.steps.reserve(steps.size());
  for (nb::handle step : steps) extras.steps.push_back(nb::cast<StepHandle&>(step).step);
  extras.foreign = streams_of(foreign);
  if (!issued.is_none()) extras.issued = Ref<CallState>(&state_of(issued));
  extras.replayed = replayed;
  extras.timed = timed;
  if (!keep.is_none()) command->keep(keep.release().ptr());
  return post(self, std::move(command), type.is_none() ? nb::handle(self.call_type) : type);
}

// Makes it a step on the whole view. False if that has been freed.
bool cover(Step& step, Step::Kind kind, const View& view, Use::Access access) {
  step.kind = kind;
  step.count = view.bytes;
  step.uses.reset(1);
  step.uses[0] = {view.owner->block->try_hold(), view.offset, -1, access};
  return bool(step.uses[0].block);
}

// These two come with nearly every job, and Python takes several times as long to build them.

void allocate(Client& self, const View& view, bool zeroed) {
  auto command = Ref<Command>::adopt(new Command);
  if (zeroed) {
    auto allocation = std::make_shared<Step>(), fill = std::make_shared<Step>();
    cover(*allocation, Step::kAllocate, view, Use::kOverwrite);
    cover(*fill, Step::kFill, view, Use::kOverwrite);
    fill->params.reset(1);
    command->extended().steps = {std::move(allocation), std::move(fill)};
  } else {
    cover(command->only, Step::kAllocate, view, Use::kOverwrite);
  }
  post(self, std::move(command), self.call_type);
}

nb::object download(Client& self, const View& view, nb::handle array) {
  if (view.owner->block->is_shared()) return nb::none();
  auto command = Ref<Command>::adopt(new Command);
  if (!cover(command->only, Step::kDownload, view, Use::kRead)) return nb::none();
  command->only.host = data_of(array);
  command->extended();
  command->keep(Py_NewRef(array.ptr()));
  return post(self, std::move(command), self.call_type);
}

void make_client(Client* self, nb::capsule table, std::string device, std::size_t memory,
                 int policy, int streams, bool chains, Mailbox& mailbox, nb::object state,
                 bool queues, nb::object runner, nb::object call_type, nb::object buffer_type,
                 nb::object send_slowly, int ordinal) {
  auto* backend =
      static_cast<std::shared_ptr<Backend>*>(PyCapsule_GetPointer(table.ptr(), kBackendCapsule));
  if (!backend) throw nb::python_error();
  Engine::Options options{std::move(device), memory, Engine::Policy(policy), streams, chains};
  auto engine = make_fork_safe<Engine>(*backend, Ref(&mailbox.fault_call()), std::move(options));
  Status status = [&] {
    WithoutGil released;
    return engine->start();
  }();
  check(*engine, status);
  mailbox.attach(engine);
  new (self) Client{engine,
                    mailbox.shared_from_this(),
                    nb::cast<ServiceState*>(state),
                    queues,
                    !engine->completions().is_told(),
                    state,
                    runner,
                    call_type,
                    buffer_type,
                    send_slowly,
                    ordinal};
}

// The client refers back to the Python object that holds it.
int traverse_client(PyObject* object, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(object));
  if (!nb::inst_ready(object)) return 0;
  Client& self = *nb::inst_ptr<Client>(object);
  Py_VISIT(self.runner.ptr());
  Py_VISIT(self.send_slowly.ptr());
  return 0;
}

PyType_Slot client_slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(traverse_client)}, {}};

void bind_client(nb::module_& m) {
  nb::class_<Pinned>(m, "Pinned").def_prop_ro("address", [](Pinned& self) {
    return reinterpret_cast<std::uintptr_t>(self.memory);
  });

  nb::class_<Client>(m, "Client", nb::type_slots(client_slots))
      .def("__init__", make_client)
      .def("send", send, "steps"_a, "keep"_a = nb::none(), "issued"_a = nb::none(),
           "foreign"_a = std::vector<std::uintptr_t>{}, "replayed"_a = false, "timed"_a = false,
           "type"_a = nb::none())
      .def("allocate", allocate)
      .def("download", download)
      .def("issue",
           [](Client& self, nb::handle call) {
             Command& command = command_of(call);
             if (jumps_the_queue(command)) return false;
             if (serving == reinterpret_cast<std::uintptr_t>(self.engine.get())) {
               command.stream = Streams::kService;
             }
             persist(*self.engine, [&] { return self.engine->try_issue(command); });
             return true;
           })
      .def("quiesce",
           [](Client& self) {
             persist(*self.engine, [&] { return self.engine->completions().idle(); });
           })
      .def("close",
           [](Client& self) {
             WithoutGil released;
             self.mailbox->attach(nullptr);
             self.engine->close();
           })
      .def("abandon",
           [](Client& self, ErrorHandle& f) {
             // The device may still be running, so nothing of it may ever be destroyed.
             new std::shared_ptr<Engine>(self.engine);
             self.engine->abandon(f.failure);
           })
      .def("idle_mark",
           [](Client& self) {
             std::int64_t issued = self.engine->issued();
             return self.engine->completions().idle() ? issued : -1;
           })
      .def("has_ended",
           [](Client& self, bool own) {
             CompletionTracker& completions = self.engine->completions();
             std::uint64_t me = thread_serial();
             if (!(own ? completions.is_clear_of(me) : completions.idle())) return false;
             return !std::ranges::count(self.engine->unobserved(), me, &Engine::Unobserved::sender);
           })
      .def("failures",
           [](Client& self) {
             std::vector<std::tuple<std::uint64_t, Nanos, ErrorHandle>> found;
             for (auto& u : self.engine->unobserved())
               found.emplace_back(u.sender, u.when, ErrorHandle{u.failure});
             return std::pair(found, self.engine->forgotten_failures());
           })
      .def("counts",
           [](Client& self) {
             Engine& e = *self.engine;
             return std::tuple(e.launches(), e.chained_launches(), e.completions().commands(),
                               e.heap->live_bytes());
           })
      .def("service_stream",
           [](Client& self) {
             Stream stream = nullptr;
             Status status = [&] {
               WithoutGil released;
               return self.engine->service_stream(&stream);
             }();
             check(*self.engine, status);
             return reinterpret_cast<std::uintptr_t>(stream);
           })
      .def_prop_ro("token",
                   [](Client& self) { return reinterpret_cast<std::uintptr_t>(self.engine.get()); })
      .def("pin",
           [](Client& self, std::size_t bytes) {
             void* memory = nullptr;
             Status status = [&] {
               WithoutGil released;
               Entered entered(*self.engine->backend);
               self.engine->heap->sweep_pinned();
               return self.engine->backend->allocate_pinned(bytes, &memory);
             }();
             check(*self.engine, status);
             return new Pinned{self.engine->heap, memory};
           })
      .def("empty_cache",
           [](Client& self) {
             WithoutGil released;
             Entered entered(*self.engine->backend);
             self.engine->heap->empty_cache();
             self.engine->backend->trim();
           })
      .def("await_foreign",
           [](Client& self, std::vector<std::uintptr_t> handles) {
             std::vector<Stream> streams = streams_of(handles);
             WithoutGil released;
             self.engine->await_foreign(streams);
           })
      .def("enter", [](Client& self) { return self.engine->backend->enter() == kOk; })
      .def("leave", [](Client& self) { self.engine->backend->leave(); })
      .def("trace", [](Client& self, std::size_t limit) { self.engine->trace(limit); })
      .def("take_trace",
           [](Client& self) {
             auto [records, dropped] = self.engine->completions().take_trace();
             nb::list rows;
             for (Traced& r : records) {
               rows.append(
                   nb::make_tuple(r.name, r.sender, r.stream, r.sent, r.issued, r.start, r.end));
             }
             return nb::make_tuple(rows, dropped);
           })
      .def("skip_waits", [](Client& self) { self.engine->skip_waits(); });

  m.def("serve", [](std::uintptr_t token) { return std::exchange(serving, token); });
  m.def("device_seconds", [](nb::handle call) { return command_of(call).extended().seconds; });
  m.def("issued_at", [](nb::handle call) { return command_of(call).extended().issued_at; });
}

}  // namespace bindings

void bind_services(nb::module_& m) {
  bindings::bind_client(m);
  bindings::bind_view(m);
  bindings::bind_step(m);
  bind_launcher(m);
  bind_exchange(m);
}

}  // namespace ga
