#include "frameworks.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>

namespace ga {
namespace frameworks {

// The start of DLPack 1's DLPackExchangeAPI.
struct ExchangeApi {
  std::uint32_t major, minor;
  void *previous, *allocate, *managed_from_object, *managed_to_object;
  int (*tensor_from_object)(void* object, nb::dlpack::dltensor* out);
};

constexpr int kCpu = 1, kCuda = 2, kPinned = 3;
constexpr std::uint8_t kComplex = 5;
constexpr Address kLargestStorage = Address{1} << 40;

std::atomic<PyObject*> tensor_classes[2], cupy_class;
std::atomic<const ExchangeApi*> torch_api;
std::atomic<PyObject*> torch_stream_getter, cupy_stream_getter, version_incrementer;
std::atomic<PyObject*> data_types[256][32];  // By DLPack's code and size in bytes.

std::int64_t number(PyObject* object, PyObject* name) {
  return nb::cast<std::int64_t>(attribute(object, name));
}

// Unless `strided`, the axes are dense.
template <class Size, class Stride>
void add_axes(ForeignArray& array, std::size_t rank, Size size_of, bool strided, Stride stride_of) {
  array.axes.resize(rank);
  std::int64_t dense = array.itemsize;
  for (std::size_t axis = rank; axis-- > 0; dense *= array.axes[axis].size) {
    array.axes[axis] = {size_of(axis), strided ? stride_of(axis) : dense};
  }
}

ForeignArray from_dlpack(const nb::dlpack::dltensor& tensor) {
  const nb::dlpack::dtype type = tensor.dtype;
  std::atomic<PyObject*>& found = data_types[type.code][type.bits / 8];
  if (!found.load())
    found = call_python(known.find_dlpack_type, type.code, type.bits).release().ptr();
  const std::int64_t lane = std::max(type.bits / 8, 1), element = lane * type.lanes;
  ForeignArray array{{tensor.device.device_type, tensor.device.device_id},
                     reinterpret_cast<Address>(tensor.data) + tensor.byte_offset,
                     nb::borrow(found.load()),
                     element};
  add_axes(
      array, tensor.ndim, [&](std::size_t axis) { return tensor.shape[axis]; }, tensor.strides,
      [&](std::size_t axis) { return tensor.strides[axis] * element; });
  if (type.lanes != 1) array.axes.push_back({type.lanes, array.itemsize = lane});
  return array;
}

// From the attributes that NumPy gives an array. `strides` may be None.
ForeignArray from_attributes(ForeignArray::Device device, Address address, nb::object dtype,
                             nb::tuple shape, nb::handle strides) {
  ForeignArray array{device, address, data_type_of(dtype.ptr()),
                     number(dtype.ptr(), GA_NAME("itemsize"))};
  add_axes(
      array, shape.size(), [&](std::size_t axis) { return nb::cast<std::int64_t>(shape[axis]); },
      !strides.is_none(), [&](std::size_t axis) { return nb::cast<std::int64_t>(strides[axis]); });
  return array;
}

// The array, and what keeps its memory.
std::pair<ForeignArray, nb::capsule> read_capsule(nb::capsule capsule) {
  nb::ndarray<> writable;
  nb::ndarray<nb::ro> held;
  if (nb::try_cast(capsule, writable, false)) {
    held = nb::ndarray<nb::ro>(writable);
  } else if (!nb::try_cast(capsule, held, false)) {
    throw nb::buffer_error("it is not a DLPack tensor that can be read");
  }
  ForeignArray array = from_dlpack({const_cast<void*>(held.data()),
                                    {held.device_type(), held.device_id()},
                                    std::int32_t(held.ndim()),
                                    held.dtype(),
                                    const_cast<std::int64_t*>(held.shape_ptr()),
                                    const_cast<std::int64_t*>(held.stride_ptr())});
  array.source.read_only = !writable.is_valid();
  auto drop = [](void* p) noexcept { delete static_cast<nb::ndarray<nb::ro>*>(p); };
  return {std::move(array), nb::capsule(new nb::ndarray<nb::ro>(held), drop)};
}

bool is_plain_tensor(PyObject* object) {
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  return type == tensor_classes[0].load() || type == tensor_classes[1].load();
}

std::optional<ForeignArray> read_tensor(PyObject* object) {
  nb::dlpack::dltensor tensor;
  if (torch_api.load()->tensor_from_object(object, &tensor) != 0) throw nb::python_error();
  auto is = [&](PyObject* method) {
    return checked(PyObject_CallMethodNoArgs(object, method)).ptr() != Py_False;
  };
  // The exchange passes these as if their sign had been applied.
  if (is(GA_NAME("is_neg")) || (tensor.dtype.code == kComplex && is(GA_NAME("is_conj")))) return {};
  ForeignArray array = from_dlpack(tensor);
  // A view into freed storage has its offset for an address. Real ones are seldom so low.
  if (array.address < kLargestStorage) {
    nb::object offset = checked(PyObject_CallMethodNoArgs(object, GA_NAME("storage_offset")));
    if (array.address == nb::cast<Address>(offset) * array.itemsize) array.address = 0;
  }
  return array;
}

ForeignArray read_cupy(PyObject* array) {
  nb::object memory = attribute(array, GA_NAME("data"));
  return from_attributes({kCuda, number(memory.ptr(), GA_NAME("device_id"))},
                         number(memory.ptr(), GA_NAME("ptr")), attribute(array, GA_NAME("dtype")),
                         nb::tuple(attribute(array, GA_NAME("shape"))),
                         attribute(array, GA_NAME("strides")));
}

// A global of a module that has been imported, or null.
nb::object global_of(PyObject* module_name, PyObject* name) {
  PyObject* module = PyDict_GetItemWithError(PyImport_GetModuleDict(), module_name);
  if (!module || !PyModule_Check(module)) return {};
  return nb::borrow(PyDict_GetItemWithError(PyModule_GetDict(module), name));
}

// A handle that means the same on any thread. A thread's own default stream has none, but it is
// ordered against the legacy one.
Stream portable(nb::handle number) {
  auto handle = number.is_none() ? 0 : nb::cast<std::uintptr_t>(number);
  return handle <= 2 ? kLegacyStream : reinterpret_cast<Stream>(handle);
}

std::optional<Stream> torch_stream(Backend& backend, int ordinal) {
  if (PyObject* getter = torch_stream_getter.load()) {
    return portable(checked(PyObject_CallOneArg(getter, nb::int_(ordinal).ptr())));
  }
  // Asking any sooner would start PyTorch's CUDA.
  if (global_of(GA_NAME("torch.cuda"), GA_NAME("_initialized")).ptr() != Py_True) return {};
  nb::object getter = nb::module_::import_("torch._C").attr("_cuda_getCurrentRawStream");
  Entered entered(backend);  // The first call makes a context current, if none is.
  Stream stream = portable(getter(ordinal));
  torch_stream_getter.store(getter.release().ptr());
  return stream;
}

std::optional<Stream> cupy_stream(int ordinal, nb::object* keep) {
  if (!cupy_stream_getter.load()) {
    nb::object getter = global_of(GA_NAME("cupy.cuda"), GA_NAME("get_current_stream"));
    if (!getter) return {};
    cupy_stream_getter.store(getter.release().ptr());
  }
  nb::object current =
      checked(PyObject_CallOneArg(cupy_stream_getter.load(), nb::int_(ordinal).ptr()));
  Stream stream = portable(attribute(current.ptr(), GA_NAME("ptr")));
  if (stream != kLegacyStream) *keep = std::move(current);
  return stream;
}

// A large model's are thousands of scattered objects, so the time goes in cache misses.
nb::bytes identities(nb::list containers, nb::list dicts, nb::list keys, nb::list tensors) {
  std::vector<Address> found;
  found.reserve(containers.size() + tensors.size());
  auto each = [](nb::list objects, auto visit) {
    constexpr std::size_t kAhead = 8;
    for (std::size_t i = 0, count = objects.size(); i < count; ++i) {
      if (i + kAhead < count) __builtin_prefetch(PyList_GET_ITEM(objects.ptr(), i + kAhead));
      visit(PyList_GET_ITEM(objects.ptr(), i), i);
    }
  };
  auto note = [](PyObject* object, void* list) {
    return static_cast<std::vector<Address>*>(list)->push_back(Address(object)), 0;
  };
  each(containers, [&](PyObject* container, std::size_t) {
    nb::ft_object_guard locked(container);
    if (traverseproc traverse = Py_TYPE(container)->tp_traverse) traverse(container, note, &found);
  });
  each(dicts, [&](PyObject* dict, std::size_t i) {
    PyObject* value = PyDict_GetItem(dict, nb::object(keys[i]).ptr());
    note(value ? value : Py_None, &found);
  });
  each(tensors, [&](PyObject* object, std::size_t) {
    nb::dlpack::dltensor tensor;
    if (is_plain_tensor(object) && torch_api.load()->tensor_from_object(object, &tensor) == 0)
      return found.push_back(Address(tensor.data) + tensor.byte_offset);
    PyErr_Clear();
    found.push_back(current_address(object));
  });
  return nb::bytes(found.data(), found.size() * sizeof(Address));
}

}  // namespace frameworks

ForeignArray::Verdict ForeignArray::check(Device wanted, bool any_layout) const {
  using namespace frameworks;
  int kind = device.first == kPinned ? kCpu : device.first;
  bool is_there = kind == kCpu || device.second == kAnyGpu || device.second == wanted.second;
  if (kind != wanted.first || !is_there) return kElsewhere;
  if (dense_bytes() == 0) return kUsable;
  std::int64_t dense = itemsize;
  for (auto axis = axes.rbegin(); axis != axes.rend(); dense *= axis++->size) {
    if (!any_layout && axis->size != 1 && axis->stride != dense) return kStrided;
  }
  return address ? kUsable : kFreed;
}

std::size_t ForeignArray::dense_bytes() const {
  std::size_t bytes = itemsize;
  for (Axis axis : axes) bytes *= axis.size;
  return bytes;
}

std::pair<Address, Address> ForeignArray::extent() const {
  Address low = address, high = address + itemsize;
  for (Axis axis : axes) {
    if (axis.size == 0) return {address, address};
    (axis.stride < 0 ? low : high) += (axis.size - 1) * axis.stride;
  }
  return {low, high};
}

std::optional<ForeignArray> read_array(PyObject* object, ForeignArray::Device device,
                                       bool any_layout) try {
  using namespace frameworks;
  bool is_tensor = is_plain_tensor(object);
  if (!is_tensor && !nb::handle(object).type().is(cupy_class.load())) return {};
  std::optional<ForeignArray> array = is_tensor ? read_tensor(object) : read_cupy(object);
  if (!array || array->check(device, any_layout) != ForeignArray::kUsable) return {};
  array->source.library = is_tensor ? kTorch : kCupy;
  return array;
} catch (const nb::python_error& error) {
  if (!error.matches(PyExc_Exception)) throw;
  return {};
}

nb::object hold_memory(nb::handle tensor) {
  return call_python(attribute(tensor.ptr(), GA_NAME("detach")));
}

Address current_address(nb::handle tensor) {
  return nb::cast<Address>(call_python(attribute(tensor.ptr(), GA_NAME("data_ptr"))));
}

void increment_version(nb::handle tensor) {
  call_python(frameworks::version_incrementer.load(), nb::make_tuple(tensor));
}

std::optional<Stream> current_stream(Library library, Backend& backend, int ordinal,
                                     nb::object* keep) {
  using namespace frameworks;
  return library == kTorch ? torch_stream(backend, ordinal) : cupy_stream(ordinal, keep);
}

bool is_backward_thread() {
  thread_local const bool is_named_so = [] {
    char name[16] = "";
    pthread_getname_np(pthread_self(), name, sizeof name);
    return std::string_view(name).starts_with("pt_autograd");
  }();
  return is_named_so;
}

StreamOrderedReuse::StreamOrderedReuse(Library library, int ordinal, Stream stream,
                                       bool is_blocking)
    : library_(library), is_blocking_(is_blocking) {
  if (library != kTorch) return;
  has_graph_trees_ =
      PyDict_Contains(PyImport_GetModuleDict(), GA_NAME("torch._inductor.cudagraph_trees")) == 1 &&
      call_python(known.has_graph_trees, ordinal).ptr() == Py_True;
  torch_stream_ = call_python(known.lasting_torch_stream, ordinal, Address(stream), is_blocking);
}

bool StreamOrderedReuse::protects(nb::handle array) const {
  if (library_ == kCupy) {
    // Its pool reuses memory on the stream that allocated it, and cannot be told of another.
    nb::object memory = attribute(attribute(array.ptr(), GA_NAME("data")).ptr(), GA_NAME("mem"));
    std::string_view kind = Py_TYPE(memory.ptr())->tp_name;
    return is_blocking_ && kind.ends_with("PooledMemory");
  }
  // Their memory must be let go just as PyTorch's own operations would, and on no other stream.
  if (has_graph_trees_) return true;
  if (torch_stream_.is_none()) return false;
  nb::object torch = frameworks::global_of(GA_NAME("torch"), GA_NAME("_C"));
  auto ask = [](nb::handle object, PyObject* method, nb::handle argument) {
    return checked(
        or_park([&] { return PyObject_CallMethodOneArg(object.ptr(), method, argument.ptr()); }));
  };
  // A tensor may be over another library's memory, of which PyTorch's allocator knows nothing.
  nb::object storage = ask(torch, GA_NAME("_storage_address"), array);
  if (ask(torch, GA_NAME("_has_Standard_Deleter"), storage).ptr() != Py_True) return false;
  ask(array, GA_NAME("record_stream"), torch_stream_);
  return true;
}

bool has_hidden_streams() { return PyDict_Contains(PyImport_GetModuleDict(), GA_NAME("jax")) == 1; }

void bind_frameworks(nb::module_& m) {
  using namespace frameworks;
  using namespace nb::literals;
  nb::class_<ForeignArray>(m, "ForeignArray")
      .def_static("from_attributes", from_attributes, "device"_a, "address"_a, "dtype"_a, "shape"_a,
                  "strides"_a.none())
      .def_static("from_capsule", read_capsule)
      .def_rw("device", &ForeignArray::device)
      .def_ro("address", &ForeignArray::address)
      .def("check", [](ForeignArray& self, ForeignArray::Device on,
                       bool any_layout) { return int(self.check(on, any_layout)); })
      .def("set_source", [](ForeignArray& self, int library, Address stream, bool read_only) {
        self.source = {Library(library), Stream(stream), self.source.read_only || read_only};
      });
  m.def(
      "portable_stream", [](nb::handle stream) { return Address(portable(stream)); },
      "stream"_a.none());
  m.def("identities", identities);
  m.def("is_backward_thread", is_backward_thread);
  m.def("learn_tensors", [](nb::object tensor, nb::object parameter, nb::capsule exchange) {
    auto* api = static_cast<const ExchangeApi*>(exchange.data("dlpack_exchange_api"));
    if (api->major != 1 || !api->tensor_from_object) return;
    torch_api.store(api);
    tensor_classes[0].store(tensor.release().ptr());
    tensor_classes[1].store(parameter.release().ptr());
  });
  m.def("learn_versions",
        [](nb::object increment) { version_incrementer.store(increment.release().ptr()); });
  m.def("learn_cupy_arrays", [](nb::object type) { cupy_class.store(type.release().ptr()); });
}

}  // namespace ga
