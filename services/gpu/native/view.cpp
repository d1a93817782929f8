#include "view.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "client.h"

namespace ga {
namespace view {

constexpr std::size_t kLargestBuffer = std::size_t{1} << 62;

struct Object {
  PyObject ob_base;
  View view;
};

PyTypeObject* type = nullptr;

View& of(PyObject* self) { return reinterpret_cast<Object*>(self)->view; }
Py_ssize_t size_at(PyObject* shape, Py_ssize_t axis) {
  return PyLong_AsSsize_t(PyTuple_GET_ITEM(shape, axis));
}

// The bytes that the axes from `first` on take. Past the largest buffer, some larger number.
std::size_t bytes_of(PyObject* shape, Py_ssize_t first, std::size_t itemsize) {
  std::size_t bytes = itemsize;
  for (Py_ssize_t axis = first; axis < PyTuple_GET_SIZE(shape); ++axis) {
    Py_ssize_t size = size_at(shape, axis);
    if (size < 0) PyErr_Clear();
    if (__builtin_mul_overflow(bytes, std::size_t(size), &bytes)) bytes = SIZE_MAX;
  }
  return bytes;
}

nb::object part(const View& whole, std::uint64_t start, nb::object shape, nb::object data_type) {
  View made = whole;
  made.offset += start;
  made.type_object = std::move(data_type);
  made.bytes = bytes_of(shape.ptr(), 0, made.type().itemsize);
  made.shape = std::move(shape);
  return make_buffer(std::move(made));
}

struct Span {
  Py_ssize_t start, count;
  bool is_contiguous;
};

Span span_of(PyObject* slice, Py_ssize_t size) {
  Py_ssize_t start, stop, step;
  if (PySlice_Unpack(slice, &start, &stop, &step) < 0) throw nb::python_error();
  Py_ssize_t count = PySlice_AdjustIndices(size, &start, &stop, step);
  return {std::max<Py_ssize_t>(start, 0), count, step == 1 || count <= 1};
}

// Integers for the leading axes, then one slice with no step, then slices of whole axes.
PyObject* subscript(PyObject* object, PyObject* key) try {
  const View& self = of(object);
  PyObject* shape = self.shape.ptr();
  std::span keys = PyTuple_Check(key) ? std::span(&PyTuple_GET_ITEM(key, 0), PyTuple_GET_SIZE(key))
                                      : std::span(&key, 1);
  Py_ssize_t rank = PyTuple_GET_SIZE(shape), given = keys.size(), axis = 0;
  auto stride = [&] { return bytes_of(shape, axis + 1, self.type().itemsize); };
  std::uint64_t start = 0;
  // To NumPy, a bool is a mask.
  for (; axis < std::min(rank, given) && !PySlice_Check(keys[axis]) && !PyBool_Check(keys[axis]);
       ++axis) {
    nb::object whole = integer_of(keys[axis]);
    if (!whole) break;
    Py_ssize_t size = size_at(shape, axis), index = PyNumber_AsSsize_t(whole.ptr(), nullptr);
    if (index < -size || index >= size) {
      return PyErr_Format(PyExc_IndexError, "index %S is outside an axis of %zd", keys[axis], size);
    }
    start += (index < 0 ? index + size : index) * stride();
  }
  if (given > rank ||
      !std::ranges::all_of(keys.subspan(axis), [](PyObject* k) { return PySlice_Check(k); })) {
    return PyErr_Format(PyExc_IndexError, "%R is not integers and slices for a shape of %R", key,
                        shape);
  }
  nb::object rest = checked(PyTuple_New(rank - axis));
  for (Py_ssize_t i = axis; i < rank; ++i) {
    nb::object size = nb::borrow(PyTuple_GET_ITEM(shape, i));
    if (i < given) {
      Span span = span_of(keys[i], size_at(shape, i));
      if (!span.is_contiguous || (i > axis && span.count != size_at(shape, i))) {
        return PyErr_Format(PyExc_ValueError, "%R is not contiguous, and a Buffer must be", key);
      }
      if (i == axis) start += span.start * stride(), size = nb::int_(span.count);
    }
    PyTuple_SET_ITEM(rest.ptr(), i - axis, size.release().ptr());
  }
  return part(self, start, std::move(rest), self.type_object).release().ptr();
} catch (nb::python_error& error) {
  return error.restore(), nullptr;
}

// This makes it a sequence, for iteration, unpacking and `reversed`.
PyObject* item(PyObject* object, Py_ssize_t index) {
  nb::object key = nb::steal(PyLong_FromSsize_t(index));
  return key ? subscript(object, key.ptr()) : nullptr;
}

int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(of(self).client_object.ptr());
  return 0;
}

void destroy(PyObject* self) {
  PyTypeObject* subtype = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  of(self).~View();
  subtype->tp_free(self);
  Py_DECREF(subtype);
}

PyObject* refuse_creation(PyTypeObject*, PyObject*, PyObject*) {
  return PyErr_Format(PyExc_TypeError, "a Buffer comes from gpu.upload, gpu.empty or gpu.zeros");
}

template <auto read>
PyObject* get(PyObject* self, void*) {
  return nb::cast(read(of(self))).release().ptr();
}

#define GA_FIELD(name, value) {name, get<[](View& v) { return value; }>, nullptr, nullptr, nullptr}
PyGetSetDef properties[] = {
    GA_FIELD("_shape", v.shape),
    GA_FIELD("_dtype", v.type().dtype),
    GA_FIELD("_client", v.client_object),
    GA_FIELD("_context", v.client().context),
    GA_FIELD("_offset", v.offset),
    GA_FIELD("_nbytes", v.bytes),
    GA_FIELD("_base", v.block().address.load()),
    GA_FIELD("_kind", int(v.block().kind)),
    GA_FIELD("_kept", nb::handle(v.block().kept() ? v.block().kept() : Py_None)),
    GA_FIELD("_block", reinterpret_cast<std::uintptr_t>(&v.block())),
    GA_FIELD("_views", v.block().kind == Block::kOwned ? v.owner.use_count() : 0),
    GA_FIELD("_freed", v.block().freed.load()),
    GA_FIELD("_writable", v.is_writable()),
    {}};
#undef GA_FIELD

PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(refuse_creation)},
                       {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
                       {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                       {Py_tp_getset, properties},
                       {Py_mp_subscript, reinterpret_cast<void*>(subscript)},
                       {Py_sq_item, reinterpret_cast<void*>(item)},
                       {}};

PyType_Spec spec = {"gpuactors._native.View", sizeof(Object), 0,
                    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots};

}  // namespace view

BlockOwner::~BlockOwner() {
  end();
  if (!block->heap->origin.inherited()) block->forget();
}

void BlockOwner::release(Ref<Block> hold) const {
  static const ServiceState always_open;
  if (!hold || block->heap->untracked_steps.load() == 0 || block->heap->origin.inherited()) return;
  auto command = Ref<Command>::adopt(new Command);
  command->is_finaliser = true;
  command->only.kind = Step::kFree;
  command->only.uses.emplace_back(std::move(hold), 0u, Range{}, Use::kRead);
  command->name_after_steps();
  if (auto mailbox = mailbox_.lock()) mailbox->post(*command, always_open, {.bounded = false});
}

Use* View::add_to(Step& step, Use::Access access, bool exact) const {
  Ref<Block> hold = block().try_hold();
  if (!hold) return nullptr;
  Use& use = step.uses.emplace_back(std::move(hold), offset,
                                    exact ? Range{offset, offset + bytes} : reach, access);
  use.in_region = is_region;
  return &use;
}

View* as_view(PyObject* object) {
  return PyObject_TypeCheck(object, view::type) ? &view::of(object) : nullptr;
}

View& view_of(nb::handle buffer) {
  if (View* view = as_view(buffer.ptr())) return *view;
  throw nb::type_error("not a Buffer");
}

nb::object make_buffer(View made) {
  auto* type = reinterpret_cast<PyTypeObject*>(made.client().buffer_type.ptr());
  nb::object buffer = checked(type->tp_alloc(type, 0));
  new (&view::of(buffer.ptr())) View(std::move(made));
  return buffer;
}

nb::object make_buffer(nb::handle client_object, nb::object shape, nb::object type,
                       Block::Kind kind, Address address, nb::object keep) {
  Client& client = *nb::inst_ptr<Client>(client_object);
  std::size_t bytes = view::bytes_of(shape.ptr(), 0, nb::inst_ptr<DataType>(type)->itemsize);
  if (bytes > view::kLargestBuffer)
    call_python(client.context.attr("_refuse_size"), shape, nb::inst_ptr<DataType>(type)->itemsize);
  auto* block = new Block(client.engine->heap, kind, bytes, keep.release().ptr());
  return make_buffer({std::make_shared<BlockOwner>(block, client.mailbox),
                      nb::borrow(client_object), std::move(type), std::move(shape), address, bytes,
                      kind == Block::kForeign ? Range{address, address + bytes} : Range{}});
}

bool aliases(const Block& a, Range in_a, const Block& b, Range in_b) {
  if (&a != &b && a.kind != Block::kForeign && b.kind != Block::kForeign) return false;
  // Nobody else can have memory that is still to be allocated.
  auto is_pending = [](const Block& block) {
    return block.kind == Block::kOwned && !block.address;
  };
  if (&a != &b && (is_pending(a) || is_pending(b))) return false;
  Address base_a = &a == &b ? 0 : a.address.load(), base_b = &a == &b ? 0 : b.address.load();
  return Range{base_a + in_a.begin, base_a + in_a.end}.overlaps(
      {base_b + in_b.begin, base_b + in_b.end});
}

void bind_view(nb::module_& m) {
  using namespace nb::literals;
  view::type =
      reinterpret_cast<PyTypeObject*>(checked(PyType_FromSpec(&view::spec)).release().ptr());
  m.attr("View") = nb::handle(view::type);
  nb::class_<DataType>(m, "DataType")
      .def("__init__",
           [](DataType* self, nb::object dtype, int number, std::size_t itemsize, int category) {
             new (self) DataType{dtype, number, itemsize, {Category(category), itemsize}};
           })
      .def_ro("dtype", &DataType::dtype);

  m.def(
      "data_type_of", [](nb::handle dtype) { return data_type_of(dtype.ptr()); }, "dtype"_a.none());
  m.def(
      "view_part",
      [](nb::handle whole, std::uint64_t start, nb::tuple shape, nb::handle dtype) {
        const View& self = view_of(whole);
        return view::part(self, start, shape,
                          dtype.is_none() ? self.type_object : data_type_of(dtype.ptr()));
      },
      "whole"_a, "start"_a, "shape"_a, "dtype"_a = nb::none());
  m.def("view_region", [](nb::handle whole) {
    View made = view_of(whole);
    made.reach = {made.offset, made.offset + made.bytes};
    made.is_region = true;
    return make_buffer(std::move(made));
  });
  m.def("view_reach", [](nb::handle part) {
    View made = view_of(part);
    Range reach = made.reach == Range{} ? Range{0, made.block().bytes} : made.reach;
    made.offset = reach.begin;
    return view::part(made, 0, nb::make_tuple(reach.size()), data_type_of(GA_NAME("uint8")));
  });
  m.def("view_readonly", [](nb::handle whole) {
    View made = view_of(whole);
    made.read_only = true;
    return make_buffer(std::move(made));
  });
  m.def("views_alias", [](nb::handle first, nb::handle second) {
    const View &a = view_of(first), &b = view_of(second);
    return aliases(a.block(), {a.offset, a.offset + a.bytes}, b.block(),
                   {b.offset, b.offset + b.bytes});
  });
  m.def("view_free", [](nb::handle buffer) { view_of(buffer).owner->end(); });
  m.def("view_spare", [](nb::handle buffer) { view_of(buffer).block().spared.store(true); });
  m.def("view_list_variables", [](nb::handle module, std::vector<std::pair<Address, Address>> all) {
    auto ranges = std::make_unique<std::vector<Range>>();
    for (auto [address, bytes] : all) ranges->push_back({address, address + bytes});
    view_of(module).block().variables = std::move(ranges);
  });
  m.def("view_protect", [](nb::handle buffer) { view_of(buffer).block().source.read_only = true; });
  m.def("view_expose", [](nb::handle buffer) {
    Block& block = view_of(buffer).block();
    if (block.addressed.exchange(true)) return false;
    block.heap->note_addressed(block);
    return true;
  });
}

}  // namespace ga
