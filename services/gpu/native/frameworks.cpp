#include "frameworks.h"

#include <nanobind/ndarray.h>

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

std::atomic<PyObject*> tensor_classes[2], cupy_class;
std::atomic<const ExchangeApi*> torch_api;
std::atomic<PyObject*> torch_stream_getter, cupy_stream_getter;
std::atomic<PyObject*> dlpack_types[8][17];  // DataTypes, by code and size in bytes.

bool answers_yes(PyObject* object, PyObject* method) {
  return checked(PyObject_CallMethodNoArgs(object, method)).ptr() != Py_False;
}

std::optional<ForeignArray> read_tensor(PyObject* object, int device_kind, int ordinal) {
  nb::dlpack::dltensor tensor;
  if (torch_api.load()->tensor_from_object(object, &tensor) != 0) throw nb::python_error();
  int kind = tensor.device.device_type == kPinned ? kCpu : tensor.device.device_type;
  auto [code, bits, lanes] = tensor.dtype;
  if (kind != device_kind || (kind != kCpu && tensor.device.device_id != ordinal)) return {};
  if (!tensor.data || lanes != 1 || code >= 8 || bits % 8 || bits > 128) return {};
  std::int64_t count = 1;
  for (int axis = tensor.ndim; axis-- > 0; count *= tensor.shape[axis]) {
    if (tensor.strides && tensor.shape[axis] != 1 && tensor.strides[axis] != count) return {};
  }
  // The exchange passes these as if their sign had been applied.
  if (answers_yes(object, GA_NAME("is_neg"))) return {};
  if (code == kComplex && answers_yes(object, GA_NAME("is_conj"))) return {};
  std::atomic<PyObject*>& type = dlpack_types[code][bits / 8];
  if (!type.load()) type.store(call_python(known.find_dlpack_type, code, bits).release().ptr());
  return ForeignArray{ForeignSource::kTorch,
                      reinterpret_cast<Address>(tensor.data) + tensor.byte_offset,
                      std::size_t(count) * (bits / 8), nb::borrow(type.load())};
}

std::optional<ForeignArray> read_cupy(PyObject* array, int device_kind, int ordinal) {
  auto number = [](PyObject* object, PyObject* name) {
    return nb::cast<std::int64_t>(attribute(object, name));
  };
  nb::object memory = attribute(array, GA_NAME("data")), flags = attribute(array, GA_NAME("flags"));
  if (device_kind != kCuda || number(memory.ptr(), GA_NAME("device_id")) != ordinal) return {};
  if (attribute(flags.ptr(), GA_NAME("c_contiguous")).ptr() != Py_True) return {};
  return ForeignArray{ForeignSource::kCupy, Address(number(memory.ptr(), GA_NAME("ptr"))),
                      std::size_t(number(array, GA_NAME("nbytes"))),
                      data_type_of(attribute(array, GA_NAME("dtype")).ptr())};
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
  auto handle = nb::cast<std::uintptr_t>(number);
  return handle <= 2 ? kLegacyStream : reinterpret_cast<Stream>(handle);
}

}  // namespace frameworks

std::optional<ForeignArray> read_array(PyObject* object, int device_kind, int ordinal) try {
  using namespace frameworks;
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  if (type == tensor_classes[0].load() || type == tensor_classes[1].load())
    return read_tensor(object, device_kind, ordinal);
  return type == cupy_class.load() ? read_cupy(object, device_kind, ordinal) : std::nullopt;
} catch (const nb::python_error& error) {
  if (!error.matches(PyExc_Exception)) throw;
  return {};
}

std::optional<Stream> torch_stream(Backend& backend, int ordinal) {
  using namespace frameworks;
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
  using namespace frameworks;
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

bool is_imported(PyObject* module_name) {
  return PyDict_Contains(PyImport_GetModuleDict(), module_name) == 1;
}

void bind_frameworks(nb::module_& m) {
  using namespace frameworks;
  m.def("learn_tensors", [](nb::object tensor, nb::object parameter, nb::capsule exchange) {
    auto* api = static_cast<const ExchangeApi*>(exchange.data("dlpack_exchange_api"));
    if (api->major != 1 || !api->tensor_from_object) return;
    torch_api.store(api);
    tensor_classes[0].store(tensor.release().ptr());
    tensor_classes[1].store(parameter.release().ptr());
  });
  m.def("learn_cupy_arrays", [](nb::object type) { cupy_class.store(type.release().ptr()); });
}

}  // namespace ga
