// DLPack in both directions, by way of nanobind's arrays.
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include "client.h"

namespace ga {
namespace exchange {

// Another library's hold on a buffer. That library may let go while its kernels are still
// running, so the memory is released only after the streams that it was handed over on.
struct Loan {
  ~Loan() { owner->release_later(std::move(hold), std::move(streams), keep.release().ptr()); }

  std::shared_ptr<BlockOwner> owner;
  Ref<Block> hold;
  std::vector<Stream> streams;
  nb::object keep;  // Whatever keeps those streams alive.
};

void lend(Loan* self, View& view, std::vector<std::uintptr_t> streams, nb::object keep) {
  Ref<Block> hold = view.owner->block->try_hold();
  if (!hold) throw nb::key_error("freed");
  hold->exported.store(true);
  new (self) Loan{view.owner, std::move(hold), streams_of(streams), std::move(keep)};
}

auto offer(nb::handle owner, std::uintptr_t address, std::vector<std::size_t> shape,
           std::uint8_t code, std::uint8_t bits, int device_type, int device_index) {
  return nb::ndarray<nb::array_api>(reinterpret_cast<void*>(address), shape.size(), shape.data(),
                                    owner, nullptr, {code, bits, 1}, device_type, device_index);
}

nb::tuple accept(nb::capsule capsule) {
  nb::ndarray<> writable;
  nb::ndarray<nb::ro> array;
  if (nb::try_cast(capsule, writable, false)) {
    array = nb::ndarray<nb::ro>(writable);
  } else if (!nb::try_cast(capsule, array, false)) {
    throw nb::buffer_error("it is not a DLPack tensor that can be read");
  }
  bool contiguous = true;
  std::int64_t expected = 1;
  for (std::size_t axis = array.ndim(); axis-- > 0; expected *= array.shape(axis)) {
    contiguous &= array.shape(axis) == 1 || array.stride(axis) == expected;
  }
  nb::capsule owner(new nb::ndarray<nb::ro>(array),
                    [](void* p) noexcept { delete static_cast<nb::ndarray<nb::ro>*>(p); });
  nb::dlpack::dtype type = array.dtype();
  return nb::make_tuple(owner, reinterpret_cast<std::uintptr_t>(array.data()),
                        array.size() * type.lanes, type.code, type.bits,
                        contiguous || array.size() == 0, !writable.is_valid());
}

}  // namespace exchange

void bind_exchange(nb::module_& m) {
  nb::class_<exchange::Loan>(m, "Loan").def("__init__", exchange::lend);
  m.def("dlpack_offer", exchange::offer, nb::rv_policy::reference);
  m.def("dlpack_accept", exchange::accept);
}

}  // namespace ga
