#include "call_base.h"

#include <structmember.h>

#include <array>

#include "python_layer.h"

namespace ga {
namespace call_base {

PyTypeObject* type = nullptr;

CallBase& of(PyObject* self) { return *reinterpret_cast<CallBase*>(self); }
CallState& call_state(PyObject* self) { return *of(self).call_state; }

PyObject* create(PyTypeObject* subtype, PyObject* args, PyObject*) {
  PyObject* owner = PyTuple_GET_SIZE(args) ? PyTuple_GET_ITEM(args, 0) : Py_None;
  return make_call(subtype, Ref<Message>::adopt(new Message), owner);
}

std::array<PyObject**, 5> references(PyObject* self) {
  CallBase& call = of(self);
  return {&call.value, &call.error, &call.owner, &call.name, &call.place};
}

void destroy(PyObject* self) {
  PyTypeObject* subtype = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  clear_each<references>(self);
  call_state(self).release();
  subtype->tp_free(self);
  Py_DECREF(subtype);
}

PyObject* done(PyObject* self, PyObject*) { return PyBool_FromLong(call_state(self).done()); }

PyObject* wait(PyObject* self, PyObject* timeout) {
  double seconds = timeout == Py_None ? 1e9 : PyFloat_AsDouble(timeout);
  if (PyErr_Occurred()) return nullptr;
  int ended = call_state(self).wait(seconds > 0 ? Nanos(std::min(seconds, 1e9) * kSecond) : 0);
  return ended < 0 ? nullptr : PyBool_FromLong(ended);
}

PyObject* linger(PyObject* self, PyObject*) {
  constexpr Nanos kLongest = 20 * kMicro;
  thread_local Spinner spinner;
  return PyBool_FromLong(spinner.spin(kLongest, [self] { return call_state(self).done(); }));
}

PyObject* succeeded(PyObject* self, void*) {
  bool ended_well = call_state(self).done() && !call_state(self).failure();
  return PyBool_FromLong(ended_well && (!of(self).error || of(self).error == Py_None));
}

// As much of a wait as needs no deadlock detection. False with an error set.
bool wait_if_safe(PyObject* self) {
  // A search for a deadlock costs more than most waits, so a thread inside a call waits first.
  constexpr Nanos kBeforeSearch = 200 * kMicro;
  CallState& state = call_state(self);
  if (state.done() || state.origin.inherited()) return true;
  int safe = state.has(CallState::kIssued);
  if (!safe) {
    PyObject* me = this_thread_state();
    safe = me ? is_outside(me) : -1;
    Py_XDECREF(me);
  }
  return safe >= 0 && state.wait(safe ? kForever : kBeforeSearch) >= 0;
}

// A success is returned from here. Time-outs, deadlocks and failures are left to `Call._result`.
PyObject* result(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  if (!keywords && (count == 0 || (count == 1 && args[0] == Py_None))) {
    if (!wait_if_safe(self)) return nullptr;
    int has_value = attribute_is(self, GA_NAME("_succeeded"), Py_True);  // A fence overrides it.
    if (has_value < 0) return nullptr;
    if (has_value) return Py_NewRef(of(self).value ? of(self).value : Py_None);
  }
  PyObject* method = PyObject_GetAttr(self, GA_NAME("_result"));
  if (!method) return nullptr;
  PyObject* value = PyObject_Vectorcall(method, args, count, keywords);
  Py_DECREF(method);
  return value;
}

constexpr char kResultDoc[] =
    "result($self, /, timeout=None)\n--\n\n"
    "Wait, then return the result or raise the call's own exception.\n\n"
    "Raises TimeoutError if it has not ended in time, and DeadlockError if it never could.";

PyObject* may_be_brief(PyObject* self, void*) {
  return PyBool_FromLong(of(self).call_state->native || call_state(self).done());
}

PyObject* start(PyObject* self, PyObject*) { return PyBool_FromLong(call_state(self).start()); }

PyObject* expire(PyObject* self, PyObject*) {
  constexpr auto kPastWaiting = CallState::kStarted | CallState::kClaimed | CallState::kExpired;
  return PyBool_FromLong(call_state(self).try_set(CallState::kExpired, kPastWaiting));
}

PyObject* cancel(PyObject* self, PyObject*) {
  CallState& t = call_state(self);
  t.set(CallState::kCancelRequested);
  if (!t.try_set(CallState::kClaimed, CallState::kClaimed | CallState::kStarted)) Py_RETURN_FALSE;
  t.publish(make_error("CancelledError", {"the call was cancelled before it started"}));
  Py_RETURN_TRUE;
}

PyObject* settle(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  if (count < 2) return PyErr_Format(PyExc_TypeError, "_settle takes a value and an error");
  return PyBool_FromLong(settle_call(self, args[0], args[1], count > 2 && args[2] == Py_True));
}

PyObject* reject(PyObject* self, PyObject* failure) {
  ErrorHandle* native;
  if (!nb::try_cast(nb::handle(failure), native))
    return PyErr_Format(PyExc_TypeError, "no Failure");
  call_state(self).settle(native->failure);
  Py_RETURN_NONE;
}

PyObject* follow(PyObject* self, PyObject* leader) {
  if (!PyObject_TypeCheck(leader, type)) return PyErr_Format(PyExc_TypeError, "not a Call");
  call_state(self).set(CallState::kIssued);
  call_state(leader).watch(
      [follower = Ref(&call_state(self))](CallState& t) { follower->settle(t.failure()); },
      !Mailbox::served());
  if (Mailbox::served()) call_state(leader).attend_when_idle();
  Py_RETURN_NONE;
}

PyObject* notify(PyObject* self, PyObject* callback) {
  call_state(self).watch(
      [f = Py_NewRef(callback)](CallState&) { Notifier::current->push({f, true}); });
  Py_RETURN_NONE;
}

PyObject* failure(PyObject* self, void*) {
  if (!call_state(self).done() || !call_state(self).failure()) Py_RETURN_NONE;
  return nb::cast(ErrorHandle{call_state(self).failure()}).release().ptr();
}

PyObject* label(PyObject* self, void*) {
  std::string text = of(self).call_state->label();
  return PyUnicode_DecodeUTF8(text.data(), text.size(), "replace");
}

template <std::uint32_t flags>
PyObject* flag(PyObject* self, void*) {
  return PyBool_FromLong(call_state(self).has(flags));
}

PyObject* inherited(PyObject* self, void*) {
  return PyBool_FromLong(call_state(self).origin.inherited());
}

PyMethodDef methods[] = {{"_done", done, METH_NOARGS, nullptr},
                         {"result", as_method(result), METH_FASTCALL | METH_KEYWORDS, kResultDoc},
                         {"_wait", wait, METH_O, nullptr},
                         {"_linger", linger, METH_NOARGS, nullptr},
                         {"_start", start, METH_NOARGS, nullptr},
                         {"_expire", expire, METH_NOARGS, nullptr},
                         {"_cancel", cancel, METH_NOARGS, nullptr},
                         {"_settle", as_method(settle), METH_FASTCALL, nullptr},
                         {"_reject", reject, METH_O, nullptr},
                         {"_follow", follow, METH_O, nullptr},
                         {"_notify", notify, METH_O, nullptr},
                         {}};

PyMemberDef members[] = {{"_value", T_OBJECT, offsetof(CallBase, value), 0, nullptr},
                         {"_error", T_OBJECT, offsetof(CallBase, error), READONLY, nullptr},
                         {"_owner", T_OBJECT, offsetof(CallBase, owner), 0, nullptr},
                         {"_name", T_OBJECT, offsetof(CallBase, name), 0, nullptr},
                         {"_place", T_OBJECT, offsetof(CallBase, place), 0, nullptr},
                         {}};

PyGetSetDef properties[] = {
    {"_failure", failure, nullptr, nullptr, nullptr},
    {"_label", label, nullptr, nullptr, nullptr},
    {"_issued", flag<CallState::kIssued | CallState::kClaimed>, nullptr, nullptr, nullptr},
    {"_cancel_requested", flag<CallState::kCancelRequested>, nullptr, nullptr, nullptr},
    {"_expired", flag<CallState::kExpired>, nullptr, nullptr, nullptr},
    {"_may_be_brief", may_be_brief, nullptr, nullptr, nullptr},
    {"_succeeded", succeeded, nullptr, nullptr, nullptr},
    {"_inherited", inherited, nullptr, nullptr, nullptr},
    {}};

PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(create)},
                       {Py_tp_traverse, reinterpret_cast<void*>(traverse_each<references>)},
                       {Py_tp_clear, reinterpret_cast<void*>(clear_each<references>)},
                       {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                       {Py_tp_methods, methods},
                       {Py_tp_members, members},
                       {Py_tp_getset, properties},
                       {}};

PyType_Spec spec = {"gpuactors._native.CallBase", sizeof(CallBase), 0,
                    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots};

}  // namespace call_base

void bind_call_base(nb::module_& m) {
  call_base::type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&call_base::spec));
  if (!call_base::type) throw nb::python_error();
  m.attr("CallBase") = nb::handle(call_base::type);
}

PyObject* make_call(PyTypeObject* type, Ref<Message> call_state, PyObject* owner) {
  PyObject* self = type->tp_alloc(type, 0);
  if (!self) return nullptr;
  call_base::of(self).call_state = call_state.leak();
  call_base::of(self).owner = Py_NewRef(owner);
  return self;
}

bool is_call(PyObject* object) { return PyObject_TypeCheck(object, call_base::type); }

bool settle_call(PyObject* call, PyObject* value, PyObject* error, bool wake_later) {
  CallBase& base = call_base::of(call);
  if (!base.call_state->claim()) return false;
  Py_XSETREF(base.value, Py_NewRef(value));
  Py_XSETREF(base.error, Py_NewRef(error));
  announce_handover();
  base.call_state->publish(nullptr, wake_later);
  return true;
}

Message& state_of(nb::handle call) {
  if (!is_call(call.ptr())) throw nb::type_error("not a Call");
  return *call_base::of(call.ptr()).call_state;
}

}  // namespace ga
