// gpuactors._cuda. _cuda.pyi describes it.
#include <nanobind/nanobind.h>

#include "actors/native/process.h"
#include "device.h"

namespace nb = nanobind;

namespace ga::cuda {
namespace {

struct Table {
  std::shared_ptr<Device> device;
};

Handle handle_of(std::uintptr_t number) { return reinterpret_cast<Handle>(number); }

void make_table(Table* self, nb::dict found, std::uintptr_t context, std::uintptr_t partition,
                std::uintptr_t reserved, std::uintptr_t pool, std::uintptr_t housekeeping,
                std::uintptr_t move) {
  Driver driver;
#define GA_FILL(name, ...)                                          \
  if (auto address = nb::cast<std::uintptr_t>(found[#name])) {      \
    driver.name = reinterpret_cast<decltype(driver.name)>(address); \
  }
  GA_DRIVER_FUNCTIONS(GA_FILL)
  new (self) Table{make_fork_safe<Device>(driver, handle_of(context), handle_of(partition),
                                          handle_of(reserved), handle_of(pool),
                                          handle_of(housekeeping), handle_of(move))};
}

}  // namespace
}  // namespace ga::cuda

NB_MODULE(_cuda, m) {
  using namespace ga;
  using namespace ga::cuda;
  nb::set_leak_warnings(false);

  nb::dict versions;
#define GA_LIST(name, version, ...) versions[#name] = version;
  GA_DRIVER_FUNCTIONS(GA_LIST)
  m.attr("FUNCTIONS") = versions;
  m.def("is_sticky", &is_sticky);

  nb::class_<Table>(m, "Table")
      .def("__init__", make_table)
      .def("capsule",
           [](Table& self) {
             return nb::capsule(
                 new std::shared_ptr<Backend>(self.device), kBackendCapsule,
                 [](void* p) noexcept { delete static_cast<std::shared_ptr<Backend>*>(p); });
           })
      .def("set_loop_step",
           [](Table& self, std::uintptr_t f) { self.device->loop_step = handle_of(f); })
      .def("forget_graphs", [](Table& self) {
        WithoutGil released;
        self.device->forget_graphs();
      });
}
