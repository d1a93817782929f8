// PyTorch's and CuPy's arrays and current streams, read without running Python code. Neither is
// ever imported from here. All of it needs the GIL.
#pragma once

#include <optional>

#include "view.h"

namespace ga {

// A dense array of one of the two.
struct ForeignArray {
  ForeignSource::Library library;
  Address address;
  std::size_t bytes;
  nb::object type;  // A DataType.
};

// Nothing for an array that is not plainly usable on that DLPack device, or whose class Python has
// not met yet. Python's `borrow` then takes it by DLPack, or says what is wrong.
std::optional<ForeignArray> read_array(PyObject*, int device_kind, int ordinal);

// This thread's current stream; nothing if the library has not started.
std::optional<Stream> torch_stream(Backend&, int ordinal);
// Likewise. `keep` is set to what keeps the stream alive, unless it is a default one.
std::optional<Stream> cupy_stream(int ordinal, nb::object* keep);
bool is_imported(PyObject* module_name);

void bind_frameworks(nb::module_&);

}  // namespace ga
