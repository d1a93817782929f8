// The native base of Call: a CallState, and the Python objects that go with it. Written against
// the C API because every launch makes one. All of it needs the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include "mailbox.h"

namespace nb = nanobind;

namespace ga {

struct CallBase {
  PyObject ob_base;
  Message* call_state;  // Owned.
  PyObject* value;
  PyObject* error;
  PyObject* owner;         // Knows which threads the call waits for.
  PyObject *name, *place;  // What a time-out calls it. Either may be null.
};

// Python's view of a failure. nanobind's own conversion to a shared_ptr gives one whose deleter
// takes the GIL, which a native thread must never do.
struct ErrorHandle {
  ErrorPtr failure;
};

void bind_call_base(nb::module_&);

// A new instance of `type`, a subclass of CallBase; or null with an error set.
PyObject* make_call(PyTypeObject* type, Ref<Message> call_state, PyObject* owner);

bool is_call(PyObject*);

// Ends a call with a value, or with an error that is not None. False if it had ended.
bool settle_call(PyObject* call, PyObject* value, PyObject* error, bool wake_later);

// Throws TypeError for anything but a CallBase.
Message& state_of(nb::handle call);

}  // namespace ga
