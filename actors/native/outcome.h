// The native base of Call: a ticket, and the Python objects that go with it. Written against the
// C API because every launch makes one. All of it needs the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include "mailbox.h"

namespace nb = nanobind;

namespace ga {

struct Outcome {
  PyObject ob_base;
  Message* ticket;  // Owned.
  PyObject* value;
  PyObject* error;
  PyObject* owner;  // Knows which threads the call waits for.
};

// Python's view of a failure. nanobind's own conversion to a shared_ptr gives one whose deleter
// takes the GIL, which a native thread must never do.
struct FailureHandle {
  FailurePtr failure;
};

void bind_outcome(nb::module_&);

// A new instance of `type`, a subclass of Outcome; or null with an error set.
PyObject* make_outcome(PyTypeObject* type, Ref<Message> ticket, PyObject* owner);

// Throws TypeError for anything but an Outcome.
Message& ticket_of(nb::handle call);

}  // namespace ga
