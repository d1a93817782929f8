// Kernel.launch. It packs the launches that are plainly right, and hands every other to Python,
// which has the full rules and the messages. So it may decline anything, but must never accept
// what Python would refuse.
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cfloat>
#include <cmath>
#include <cstring>

#include "client.h"

namespace ga {
namespace launcher {

struct Parameter {
  enum Kind { kOther, kInt, kUint, kFloat, kBool, kPointer };
  int kind;
  std::uint32_t offset, size;
  std::uint32_t alignment;  // Of what a pointer points to.
  bool writes, restricted;
  std::vector<int> types;  // The buffers that a pointer takes. Empty: any.
  nb::object scalar;       // The NumPy type that a number takes, beside Python's own.
};

struct Launcher {
  nb::object client_owner;
  Client* client;
  Ref<LoadedKernel> code;
  std::vector<Parameter> parameters;
  std::uint32_t params_bytes = 0, pointers = 0;
  bool any_restricted = false;
  std::array<std::uint32_t, 3> max_grid, max_block;
  std::uint32_t max_threads, max_shared_bytes;  // No threads: Python takes every launch.
};

PyObject *grid_name, *block_name, *shared_name, *slow_name;

bool read_count(PyObject* value, std::uint32_t least, std::uint32_t most, std::uint32_t* out) {
  if (!PyLong_CheckExact(value)) return false;
  int overflow;
  long count = PyLong_AsLongAndOverflow(value, &overflow);
  *out = count;
  return !overflow && count >= long(least) && count <= long(most);
}

bool read_shape(PyObject* value, const std::array<std::uint32_t, 3>& most, std::uint32_t* out) {
  if (!PyTuple_CheckExact(value)) return read_count(value, 1, most[0], out);
  Py_ssize_t rank = PyTuple_GET_SIZE(value);
  for (Py_ssize_t i = 0; i < std::min<Py_ssize_t>(rank, 3); ++i) {
    if (!read_count(PyTuple_GET_ITEM(value, i), 1, most[i], out + i)) return false;
  }
  return rank >= 1 && rank <= 3;
}

bool pack_geometry(const Launcher& self, PyObject* const* values, PyObject* names, Geometry& g) {
  int shapes = 0;
  for (Py_ssize_t i = 0; names && i < PyTuple_GET_SIZE(names); ++i) {
    PyObject* name = PyTuple_GET_ITEM(names, i);
    shapes += name == grid_name || name == block_name;
    bool read = name == grid_name ? read_shape(values[i], self.max_grid, g.grid)
                : name == block_name
                    ? read_shape(values[i], self.max_block, g.block)
                    : name == shared_name &&
                          read_count(values[i], 0, self.max_shared_bytes, &g.shared_bytes);
    if (!read) return false;
  }
  return shapes == 2 && g.block[0] * g.block[1] * g.block[2] <= self.max_threads;
}

bool pack_integer(const Parameter& p, PyObject* value, std::byte* out) {
  if (!PyLong_CheckExact(value) &&
      value->ob_type != reinterpret_cast<PyTypeObject*>(p.scalar.ptr())) {
    return false;
  }
  int overflow;
  long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
  long long above = p.size == 8 ? 0 : number >> (8 * p.size - (p.kind == Parameter::kInt));
  bool fits = p.kind == Parameter::kInt ? above == 0 || above == -1 : above == 0 && number >= 0;
  std::memcpy(out, &number, p.size);
  return fits && !overflow;
}

bool pack_float(const Parameter& p, PyObject* value, std::byte* out) {
  double number;
  if (PyFloat_Check(value)) {
    number = PyFloat_AS_DOUBLE(value);
  } else if (value->ob_type == reinterpret_cast<PyTypeObject*>(p.scalar.ptr())) {
    number = PyFloat_AsDouble(value);
  } else if (std::uint32_t whole; read_count(value, 0, 1 << 24, &whole)) {
    number = whole;
  } else {
    return false;
  }
  if (p.size == sizeof(double)) return std::memcpy(out, &number, sizeof number);
  if (std::isfinite(number) && std::abs(number) > FLT_MAX) return false;
  float narrow = number;
  return std::memcpy(out, &narrow, sizeof narrow);
}

bool pack_buffer(const Launcher& self, const Parameter& p, PyObject* value, Use& use) {
  if (value->ob_type != reinterpret_cast<PyTypeObject*>(self.client->buffer_type.ptr()))
    return false;
  if (!nb::inst_ready(value)) return false;
  const View& view = *nb::inst_ptr<View>(value);
  Block& block = *view.owner->block;
  if (block.heap != self.client->engine->heap || block.is_shared() ||
      (view.offset & (p.alignment - 1)) ||
      !(p.types.empty() || std::ranges::count(p.types, view.type))) {
    return false;
  }
  use = {block.try_hold(), view.offset, std::int32_t(p.offset),
         p.writes ? Use::kUpdate : Use::kRead};
  return bool(use.block);
}

bool breaks_restrict(const Launcher& self, PyObject* const* args) {
  for (std::size_t i = 0; i < self.parameters.size(); ++i) {
    const Parameter& a = self.parameters[i];
    for (std::size_t j = 0; a.kind == Parameter::kPointer && j < i; ++j) {
      const Parameter& b = self.parameters[j];
      if (b.kind == Parameter::kPointer && (a.writes || b.writes) &&
          (a.restricted || b.restricted) &&
          nb::inst_ptr<View>(args[i])->overlaps(*nb::inst_ptr<View>(args[j]))) {
        return true;
      }
    }
  }
  return false;
}

bool pack(const Launcher& self, PyObject* const* args, std::size_t count, PyObject* names,
          Step& step) {
  if (count != self.parameters.size() || !pack_geometry(self, args + count, names, step.geometry)) {
    return false;
  }
  step.params.reset(self.params_bytes);
  step.uses.reset(self.pointers);
  Use* use = step.uses.begin();
  for (std::size_t i = 0; i < count; ++i) {
    const Parameter& p = self.parameters[i];
    std::byte* out = step.params.begin() + p.offset;
    switch (p.kind) {
      case Parameter::kInt:
      case Parameter::kUint:
        if (!pack_integer(p, args[i], out)) return false;
        break;
      case Parameter::kFloat:
        if (!pack_float(p, args[i], out)) return false;
        break;
      case Parameter::kBool:
        if (!PyBool_Check(args[i])) return false;
        *out = std::byte(args[i] == Py_True);
        break;
      case Parameter::kPointer:
        if (!pack_buffer(self, p, args[i], *use++)) return false;
        break;
      default:
        return false;
    }
  }
  step.code = self.code;
  return !(self.any_restricted && breaks_restrict(self, args));
}

PyObject* launch(PyObject* object, PyObject* const* args, Py_ssize_t count, PyObject* names) try {
  if (!nb::inst_ready(object)) return PyErr_Format(PyExc_TypeError, "this Kernel was never made");
  const Launcher& self = *nb::inst_ptr<Launcher>(object);
  if (auto command = Ref<Command>::adopt(new Command);
      pack(self, args, count, names, command->only)) {
    auto* type = reinterpret_cast<PyTypeObject*>(self.client->call_type.ptr());
    return self.client->send(std::move(command), type);
  }
  PyObject* slow = PyObject_GetAttr(object, slow_name);
  if (!slow) return nullptr;
  PyObject* call = or_park([&] { return PyObject_Vectorcall(slow, args, count, names); });
  Py_DECREF(slow);
  return call;
} catch (const std::bad_alloc&) {
  return PyErr_NoMemory();
}

PyMethodDef launch_method = {
    "launch", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(launch)),
    METH_FASTCALL | METH_KEYWORDS,
    "launch($self, /, *args, grid, block, shared_bytes=0, cluster=None, cooperative=False)\n--\n\n"
    "Check the launch, send it, and return its Call, which ends when the device has finished.\n\n"
    "`grid` counts blocks. A wrong launch raises LaunchError here, and nothing is queued. The\n"
    "buffers stay allocated until the device is done with them."};

}  // namespace launcher

void bind_launcher(nb::module_& m) {
  using namespace launcher;
  grid_name = PyUnicode_InternFromString("grid");
  block_name = PyUnicode_InternFromString("block");
  shared_name = PyUnicode_InternFromString("shared_bytes");
  slow_name = PyUnicode_InternFromString("_launch");

  nb::class_<Parameter>(m, "FastParameter")
      .def(nb::init<int, std::uint32_t, std::uint32_t, std::uint32_t, bool, bool, std::vector<int>,
                    nb::object>());

  auto type =
      nb::class_<Launcher>(m, "Launcher")
          .def("__init__",
               [](Launcher* self, nb::object client, View& module, bool writes_module,
                  std::string name, std::uintptr_t function, std::vector<Parameter> parameters,
                  std::array<std::uint32_t, 3> max_grid, std::array<std::uint32_t, 3> max_block,
                  std::uint32_t max_threads, std::uint32_t max_shared_bytes) {
                 auto code = Ref<LoadedKernel>::adopt(new LoadedKernel);
                 code->name = intern(name);
                 code->function = reinterpret_cast<void*>(function);
                 code->module = Ref(module.owner->block);
                 code->writes_module = writes_module;
                 Launcher made{client,
                               nb::cast<Client*>(client),
                               code,
                               std::move(parameters),
                               0,
                               0,
                               false,
                               max_grid,
                               max_block,
                               max_threads,
                               max_shared_bytes};
                 for (const Parameter& p : made.parameters) {
                   code->offsets.push_back(p.offset);
                   made.params_bytes = p.offset + p.size;
                   made.pointers += p.kind == Parameter::kPointer;
                   made.any_restricted |= p.restricted;
                 }
                 new (self) Launcher(std::move(made));
               });
  type.attr("launch") =
      nb::steal(PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(type.ptr()), &launch_method));
}

Ref<LoadedKernel> code_of(nb::handle kernel) { return nb::cast<launcher::Launcher&>(kernel).code; }

}  // namespace ga
