// gpuactors._host. Only this file touches Python.
#include <nanobind/nanobind.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>

#include "device.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace ga::host {
namespace {

nb::capsule table(Device& self) {
  return nb::capsule(new std::shared_ptr<Backend>(self.shared_from_this()), kBackendCapsule,
                     [](void* p) noexcept { delete static_cast<std::shared_ptr<Backend>*>(p); });
}

nb::tuple load(Device& self, nb::bytes code) {
  Library& library = self.load({code.c_str(), code.size()});
  nb::dict kernels, variables;
  for (Kernel& kernel : library.kernels) {
    nb::list sizes;
    for (const unsigned size : kernel.parameter_sizes) sizes.append(size);
    kernels[kernel.entry.symbol] =
        nb::make_tuple(reinterpret_cast<Address>(&kernel), kernel.entry.max_threads,
                       kernel.entry.static_shared_bytes, nb::tuple(sizes));
  }
  for (const VariableEntry& variable : library.variables) {
    variables[variable.symbol] =
        nb::make_tuple(reinterpret_cast<Address>(variable.address), variable.size);
  }
  return nb::make_tuple(reinterpret_cast<Address>(&library), kernels, variables);
}

}  // namespace
}  // namespace ga::host

NB_MODULE(_host, m) {
  using namespace ga::host;
  // A daemon thread may hold a device to the end.
  nb::set_leak_warnings(false);

  m.attr("MAX_THREADS") = kMaxThreads;
  m.attr("MAX_SHARED_BYTES") = kMaxSharedBytes;
  m.attr("MAX_LOCAL_BYTES") = kMaxLocalBytes;

  m.def("demangle", &demangle);
  nb::class_<Device>(m, "Device")
      .def(nb::new_(&Device::create), "cores"_a, "memory"_a)
      .def("table", &table)
      .def("load", &load, "code"_a)
      .def("unload",
           [](Device& self, ga::Address at) { self.unload(reinterpret_cast<Library*>(at)); })
      .def("resident_blocks", &Device::resident_blocks)
      .def("pause", &Device::pause)
      .def("resume", &Device::resume)
      .def("cap_memory", &Device::cap_memory)
      .def("inject_fault", &Device::inject_fault)
      .def("fail_next_launch", &Device::fail_next_launch);
}
