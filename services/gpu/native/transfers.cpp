// Steps that allocate and move data. The usual ones are built and sent here in one call, since they
// come between launches; each gives None for what Python must convert first, or refuse.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "client.h"

namespace ga {
namespace transfers {

using namespace nb::literals;
using Self = nb::pointer_and_handle<Client>;

// A contiguous array's memory, which stays where it is while the array lives.
std::byte* data_of(nb::handle array) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_SIMPLE) < 0) throw nb::python_error();
  auto* data = static_cast<std::byte*>(buffer.buf);
  PyBuffer_Release(&buffer);
  return data;
}

// Copies an upload's source, if it is small and there is room.
bool stage(Client& client, Step& step) {
  if (auto arena = client.engine->arena()) step.staged = arena->take(step.count);
  if (step.staged && step.count) std::memcpy(step.staged.get(), step.host, step.count);
  return bool(step.staged);
}

// Makes it a step on the whole view. False if that has been freed.
bool cover(Step& step, Step::Kind kind, const View& view, Use::Access access) {
  step.kind = kind;
  step.count = view.bytes;
  return view.add_to(step, access, true);
}

Ref<Command> new_command() { return Ref<Command>::adopt(new Command); }

// A command of one step, which allocates the view and then covers it.
Ref<Command> allocating(Step::Kind kind, const View& view) {
  auto command = new_command();
  command->only.kind = kind;
  command->only.allocates = true;
  command->only.count = view.bytes;
  view.add_to(command->only, Use::kOverwrite, false);
  return command;
}

// A tuple of ints from 0 up.
nb::object shape_of(nb::handle given) {
  // An array is both a sequence and an index. With no axes, it has no length.
  bool is_sequence = PySequence_Check(given.ptr()) && PySequence_Size(given.ptr()) >= 0;
  PyErr_Clear();
  nb::object sizes = is_sequence ? checked(PySequence_Tuple(given.ptr())) : nb::make_tuple(given);
  nb::object shape = checked(PyTuple_New(nb::len(sizes)));
  for (Py_ssize_t axis = 0; axis < PyTuple_GET_SIZE(sizes.ptr()); ++axis) {
    nb::object size =
        checked(PyNumber_Index(PyTuple_GET_ITEM(sizes.ptr(), axis)));  // Never a bool.
    if (PyNumber_AsSsize_t(size.ptr(), nullptr) < 0) {
      checked(PyErr_Format(PyExc_ValueError, "a shape has no negative sizes, and this is %S",
                           given.ptr()));
    }
    PyTuple_SET_ITEM(shape.ptr(), axis, size.release().ptr());
  }
  return shape;
}

nb::object allocate(Self self, nb::handle sizes, nb::handle dtype, bool zeroed) {
  nb::object buffer = make_buffer(self.h, shape_of(sizes), data_type_of(dtype.ptr()));
  auto command = allocating(zeroed ? Step::kFill : Step::kAllocate, view_of(buffer));
  command->only.params.reset(1);
  self.p->send(std::move(command));
  return buffer;
}

// The DataType of a small NumPy array that needs no conversion, or null.
nb::object type_of_plain(nb::handle array) {
  if (!array.type().is(known.ndarray)) return {};
  nb::object dtype = attribute(array.ptr(), GA_NAME("dtype"));
  PyObject* type = PyDict_GetItemWithError(known.data_types, dtype.ptr());
  if (!type || !nb::inst_ptr<DataType>(type)->dtype.equal(dtype)) return {};
  nb::object flags = attribute(array.ptr(), GA_NAME("flags"));
  return attribute(flags.ptr(), GA_NAME("c_contiguous")).ptr() == Py_True ? nb::borrow(type)
                                                                          : nb::object();
}

nb::object upload(Self self, nb::handle array) {
  nb::object type = type_of_plain(array);
  if (!type) return nb::none();
  nb::object buffer = make_buffer(self.h, attribute(array.ptr(), GA_NAME("shape")), type);
  auto command = allocating(Step::kUpload, view_of(buffer));
  Step& step = command->only;
  step.host = data_of(array);
  if (!stage(*self.p, step)) return nb::none();
  self.p->send(std::move(command));
  return buffer;
}

nb::object write(Client& self, nb::handle buffer, nb::handle array) {
  const View& view = view_of(buffer);
  nb::object type = type_of_plain(array);
  if (!type || nb::inst_ptr<DataType>(type)->number != view.type().number || !view.is_writable())
    return nb::none();
  if (!attribute(array.ptr(), GA_NAME("shape")).equal(view.shape)) return nb::none();
  auto command = new_command();
  command->only.host = data_of(array);
  if (!cover(command->only, Step::kUpload, view, Use::kOverwrite) || !stage(self, command->only))
    return nb::none();
  return self.send(std::move(command));
}

nb::object download(Client& self, nb::handle buffer, nb::handle array) {
  auto command = new_command();
  if (!cover(command->only, Step::kDownload, view_of(buffer), Use::kRead)) return nb::none();
  command->only.host = data_of(array);
  command->extended();
  command->keep(Py_NewRef(array.ptr()));
  return self.send(std::move(command));
}

nb::object fill(Client& self, nb::handle buffer, nb::handle value) {
  const View& view = view_of(buffer);
  NumberType element = view.type().element;
  if (!element.is_number() || !view.is_writable()) return nb::none();
  std::byte pattern[8];
  if (pack_number(element, value.ptr(), pattern) != Packed::kYes) return nb::none();
  auto command = new_command();
  if (!cover(command->only, Step::kFill, view, Use::kOverwrite)) return nb::none();
  // The driver is fastest with the shortest bytes that repeat.
  std::size_t width = element.size;
  while (width > 1 && !std::memcmp(pattern, pattern + width / 2, width / 2)) width /= 2;
  for (std::size_t i = 0; i < width; ++i) command->only.params.emplace_back(pattern[i]);
  return self.send(std::move(command));
}

nb::object copy(Client& self, nb::handle source, nb::handle target) {
  const View &from = view_of(source), *to = as_view(target.ptr());
  if (!to || &to->client() != &self || !to->is_writable()) return nb::none();
  if (to->type().number != from.type().number || !to->shape.equal(from.shape)) return nb::none();
  auto command = new_command();
  Step& step = command->only;
  if (!cover(step, Step::kCopy, *to, Use::kOverwrite) || !from.add_to(step, Use::kRead, true))
    return nb::none();
  if (aliases(to->block(), step.uses[0].range, from.block(), step.uses[1].range)) return nb::none();
  return self.send(std::move(command));
}

// To a device that can read this one's memory: this one takes a snapshot, and that one copies it.
nb::object copy_to_peer(Client& self, nb::handle source, nb::handle target, Client::Sent after) {
  const View &from = view_of(source), &to = view_of(target);
  nb::object buffer = make_buffer(from.client_object, from.shape, from.type_object);
  const View& snapshot = view_of(buffer);
  snapshot.block().read_remotely.store(true);
  auto first = allocating(Step::kCopy, snapshot), second = new_command();
  if (!from.add_to(first->only, Use::kRead, true) ||
      !cover(second->only, Step::kCopy, to, Use::kOverwrite))
    self.refuse_freed();
  snapshot.add_to(second->only, Use::kRemoteRead, true);
  first->extended().for_peer = true;
  // A stream that waits for another card would never learn that it had faulted, and copy junk.
  first->extras->lends_event =
      self.shares_streams && to.client().shares_streams && self.ordinal == to.client().ordinal;
  for (auto [client, call] : after) client->must_precede(call, *first);
  self.must_precede(self.send(first), *second);
  return to.client().send(std::move(second));
}

using Uses = std::vector<std::pair<nb::handle, int>>;

void add_uses(StepHandle& self, const Uses& uses, bool exact) {
  for (auto [buffer, access] : uses) {
    const View& view = view_of(buffer);
    if (!view.add_to(*self.step, Use::Access(access), exact)) view.client().refuse_freed();
    self.buffers.append(buffer);
  }
}

void make_step(StepHandle* self, Client& client, int kind, Uses uses, std::size_t count,
               nb::handle params, nb::handle host, bool stages, ErrorHandle* failure) {
  StepHandle made;
  Step& step = *made.step;
  step.kind = Step::Kind(kind);
  step.allocates = kind == Step::kAllocate;
  step.count = count;
  if (failure) step.failure = failure->failure;
  if (!params.is_none()) {
    nb::bytes data(params);
    step.params.reset(data.size());
    std::memcpy(step.params.begin(), data.data(), data.size());
  }
  add_uses(made, uses, kind >= Step::kCopy && kind <= Step::kDownload);
  if (!host.is_none()) step.host = data_of(host);
  if (step.kind == Step::kUpload && stages) stage(client, step);
  new (self) StepHandle(std::move(made));
}

}  // namespace transfers

void bind_transfers(nb::module_& m, nb::class_<Client>& client) {
  using namespace transfers;
  client.def("allocate", allocate, "shape"_a.none(), "dtype"_a.none(), "zeroed"_a)
      .def("upload", upload, "array"_a.none())
      .def("write", transfers::write, "buffer"_a, "array"_a.none())
      .def("download", download)
      .def("copy_to_peer", copy_to_peer)
      .def("fill", transfers::fill, "buffer"_a, "value"_a.none())
      .def("copy", transfers::copy, "source"_a, "target"_a.none());

  m.def("as_shape", shape_of, "shape"_a.none());
  nb::class_<StepHandle>(m, "Step")
      .def("__init__", make_step, "client"_a, "kind"_a, "uses"_a, "count"_a = 0,
           "params"_a = nb::none(), "host"_a = nb::none(), "stages"_a = true,
           "failure"_a = nb::none())
      .def("make_loop",
           [](StepHandle& self, std::size_t count, nb::handle flag, nb::handle report) {
             self.step->kind = Step::kLoop;
             self.step->count = count;
             add_uses(self, {{flag, Use::kOverwrite}, {report, Use::kOverwrite}}, false);
           })
      .def_prop_ro("staged", [](StepHandle& self) { return bool(self.step->staged); })
      .def_prop_ro("is_shared", [](StepHandle& self) {
        return std::ranges::any_of(self.step->uses, [](const Use& use) {
          return use.block->source.library != kOurs || use.block->exports.load();
        });
      });
}

}  // namespace ga
