#include "task.h"

#include <nanobind/stl/optional.h>
#include <structmember.h>

#include <array>

#include "python_layer.h"

namespace ga {
namespace task {

PyTypeObject* type = nullptr;

TaskBase& of(PyObject* self) { return *reinterpret_cast<TaskBase*>(self); }

std::array<PyObject**, 16> references(PyObject* self) {
  TaskBase& t = of(self);
  return {&t.fn,   &t.args, &t.kwargs,  &t.role,   &t.cast,  &t.timeout, &t.run_limit, &t.site,
          &t.call, &t.name, &t.context, &t.sender, &t.entry, &t.outer,   &t.batching,  &t.group};
}

void destroy(PyObject* self) {
  PyTypeObject* subtype = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  clear_each<references>(self);
  subtype->tp_free(self);
  Py_DECREF(subtype);
}

// Subclasses of Task and of Call may override the steps, so theirs are called by name.
bool is_subclass(PyObject* self, PyObject* base) {
  return reinterpret_cast<PyObject*>(Py_TYPE(self)) != base;
}

// The state of a call whose type overrides nothing, or null.
Message* plain_state(PyObject* call) {
  if (is_subclass(call, python_layer.call_type)) return nullptr;
  return reinterpret_cast<CallBase*>(call)->call_state;
}

bool is_plain_function(PyObject* fn) {
  constexpr int kSuspends = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR;
  if (!PyFunction_Check(fn)) return false;
  PyObject* attributes = reinterpret_cast<PyFunctionObject*>(fn)->func_dict;
  auto* code = reinterpret_cast<PyCodeObject*>(PyFunction_GET_CODE(fn));
  return !(code->co_flags & kSuspends) && (!attributes || PyDict_GET_SIZE(attributes) == 0);
}

// A new reference to what `@batched` put on the function, or to None.
PyObject* batching_of(PyObject* fn) {
  PyObject* attributes =
      PyFunction_Check(fn) ? reinterpret_cast<PyFunctionObject*>(fn)->func_dict : nullptr;
  // A decorator on top copies the attributes, and must not be bypassed.
  bool is_batched = attributes && PyDict_GetItem(attributes, GA_NAME("_batched_function")) == fn;
  PyObject* batching = is_batched ? PyDict_GetItem(attributes, GA_NAME("_batching")) : nullptr;
  return Py_NewRef(batching ? batching : Py_None);
}

int initialise(PyObject* self, PyObject* given, PyObject* keywords) {
  static const char* names[] = {"fn",   "args",    "kwargs",   "role",  "blocking",
                                "cast", "timeout", "priority", "place", nullptr};
  PyObject *fn, *args = nullptr, *kwargs = Py_None, *role = python_layer.call_role;
  PyObject *blocking = Py_True, *cast = Py_None, *timeout = Py_None, *priority = nullptr;
  PyObject* place = Py_None;
  if (!keywords && PyTuple_GET_SIZE(given) == 9) {  // From a handle. Parsing costs a fifth more.
    PyObject** next = &PyTuple_GET_ITEM(given, 0);
    for (auto* to : {&fn, &args, &kwargs, &role, &blocking, &cast, &timeout, &priority, &place})
      *to = *next++;
  } else if (!PyArg_ParseTupleAndKeywords(given, keywords, "O|OOOOOOOO", const_cast<char**>(names),
                                          &fn, &args, &kwargs, &role, &blocking, &cast, &timeout,
                                          &priority, &place)) {
    return -1;
  }
  TaskBase& t = of(self);
  if (t.fn) return PyErr_Format(PyExc_TypeError, "a task is made once"), -1;
  t.fn = Py_NewRef(fn);
  t.role = Py_NewRef(role);
  t.cast = Py_NewRef(cast);
  t.timeout = Py_NewRef(timeout);
  t.run_limit = Py_NewRef(Py_None);
  t.site = Py_NewRef(Py_None);
  t.outer = Py_NewRef(Py_None);
  t.group = Py_NewRef(Py_None);
  t.blocking = blocking == Py_True;
  t.batching = batching_of(fn);
  t.is_plain = t.batching != Py_None || is_plain_function(fn);
  if (role != python_layer.call_role) Py_SETREF(t.batching, Py_NewRef(Py_None));
  t.requests = t.is_ranked = role == python_layer.call_role;
  t.takes_room = true;
  if (priority && (t.priority = PyFloat_AsDouble(priority)) == -1 && PyErr_Occurred()) return -1;
  if (!(t.args = args ? Py_NewRef(args) : PyTuple_New(0))) return -1;
  if (!(t.kwargs = kwargs == Py_None ? PyDict_New() : Py_NewRef(kwargs))) return -1;
  t.name = PyFunction_Check(fn) ? Py_NewRef(reinterpret_cast<PyFunctionObject*>(fn)->func_qualname)
                                : PyObject_CallOneArg(python_layer.name_of, fn);
  if (!t.name || !(t.context = PyContext_CopyCurrent()) || !(t.sender = this_thread_state()))
    return -1;
  t.call = make_call(reinterpret_cast<PyTypeObject*>(python_layer.call_type),
                     Ref<Message>::adopt(new Message), Py_None);
  if (!t.call) return -1;
  reinterpret_cast<CallBase*>(t.call)->name = Py_NewRef(t.name);
  reinterpret_cast<CallBase*>(t.call)->place = Py_NewRef(place);
  t.sent_at = t.started_at = now();
  return 0;
}

// Another thread may read the field meanwhile. Without a GIL, only the descriptor makes that safe.
int replace([[maybe_unused]] PyObject* self, [[maybe_unused]] PyObject* name,
            [[maybe_unused]] PyObject*& field, PyObject* value) {
#ifdef Py_GIL_DISABLED
  return PyObject_SetAttr(self, name, value);
#else
  Py_XSETREF(field, Py_NewRef(value));
  return 0;
#endif
}

PyObject* forget(PyObject* self, PyObject* = nullptr) {
  TaskBase& t = of(self);
  bool is_empty = t.kwargs && PyDict_CheckExact(t.kwargs) && !PyDict_GET_SIZE(t.kwargs);
  PyObject *no_args = PyTuple_New(0), *no_kwargs = is_empty ? Py_NewRef(t.kwargs) : PyDict_New();
  bool failed = !no_args || !no_kwargs ||
                replace(self, GA_NAME("fn"), t.fn, python_layer.nothing) < 0 ||
                replace(self, GA_NAME("args"), t.args, no_args) < 0 ||
                replace(self, GA_NAME("kwargs"), t.kwargs, no_kwargs) < 0;
  Py_XDECREF(no_args);
  Py_XDECREF(no_kwargs);
  return failed ? nullptr : Py_NewRef(Py_None);
}

PyObject* offer(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  if (count != 3 || !nb::isinstance<Mailbox>(args[1]) || !nb::isinstance<ServiceState>(args[2]))
    return PyErr_Format(PyExc_TypeError, "offer takes a runner, its mailbox and a ServiceState");
  TaskBase& t = of(self);
  int outside = t.role == python_layer.call_role ? is_outside(t.sender) : 0;
  if (outside <= 0) return outside < 0 ? nullptr : Py_NewRef(Py_False);
  if (!is_call(t.call)) return PyErr_Format(PyExc_TypeError, "not a Call");
  auto& call = *reinterpret_cast<CallBase*>(t.call);
  if (replace(t.call, GA_NAME("_owner"), call.owner, args[0]) < 0) return nullptr;
  Mailbox& mailbox = *nb::inst_ptr<Mailbox>(args[1]);
  Message& message = *call.call_state;
  bool waits = t.waits_in_send;
  message.priority = t.priority;
  message.is_item = t.batching != Py_None;
  message.is_awaited = waits;
  message.keep(Py_NewRef(self));
  announce_handover();
  if (mailbox.post(message, *nb::inst_ptr<ServiceState>(args[2]), {.rings = !waits}) !=
      Mailbox::kAccepted) {
    Py_XDECREF(message.take_kept());
    Py_RETURN_FALSE;
  }
  if (waits && mailbox.await_answer(message) < 0) return nullptr;
  Py_RETURN_TRUE;
}

bool is_alike(const TaskBase& a, const TaskBase& b) {
  return a.batching == b.batching && a.entry == b.entry && a.cast == b.cast && a.group == b.group &&
         a.priority == b.priority;
}

nb::list like_runs(nb::list tasks) {
  nb::list runs, run;
  const TaskBase* last = nullptr;
  for (nb::handle task : tasks) {
    if (!PyObject_TypeCheck(task.ptr(), type)) throw nb::type_error("not a Task");
    if (!last || !is_alike(*last, of(task.ptr()))) runs.append(run = nb::list());
    run.append(task);
    last = &of(task.ptr());
  }
  return runs;
}

nb::tuple take_items(Mailbox& mailbox) {
  std::vector<PyObject*> tasks;
  std::optional<double> next = mailbox.take_items(tasks);
  nb::list items;
  for (PyObject* task : tasks) items.append(nb::steal(task));
  return nb::make_tuple(items, next);
}

PyObject* invoke(PyObject* self, bool observed) {
  TaskBase& t = of(self);
  if (observed && t.role != python_layer.internal_role) {
    int unobserved = attribute_is(python_layer.module, GA_NAME("observer"), Py_None);
    if (unobserved < 0) return nullptr;
    if (!unobserved) return call_method(GA_NAME("invoke_observed"), self);
  }
  if (!t.entry) return PyErr_Format(PyExc_AttributeError, "the task has no entry");
  PyObject *context = Py_NewRef(t.context), *entry = Py_NewRef(t.entry), *outcome = nullptr;
  if (PyContext_Enter(context) == 0) {
    outcome = call_method(GA_NAME("invoke"), entry, self);
    if (PyContext_Exit(context) < 0) Py_CLEAR(outcome);
  }
  Py_DECREF(context);
  Py_DECREF(entry);
  return outcome;
}

PyObject* perform_on(PyObject* self, PyObject* me, bool observed) {
  TaskBase& t = of(self);
  PyObject* outer = PyObject_GetAttr(me, GA_NAME("task"));
  if (!outer) return nullptr;
  t.started_at = now();
  PyObject* outcome = nullptr;
  if (replace(self, GA_NAME("outer"), t.outer, outer) == 0 &&
      PyObject_SetAttr(me, GA_NAME("task"), self) == 0) {
    outcome = invoke(self, observed);
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyObject_SetAttr(me, GA_NAME("task"), outer);  // It replaces a value, so it cannot fail.
    PyErr_Restore(type, error, traceback);
  }
  Py_DECREF(outer);
  return outcome;
}

PyObject* perform(PyObject* self, PyObject* given, PyObject* keywords) {
  static const char* names[] = {"me", "observed", nullptr};
  PyObject* me;
  int observed = true;
  if (!PyArg_ParseTupleAndKeywords(given, keywords, "O|p", const_cast<char**>(names), &me,
                                   &observed))
    return nullptr;
  return perform_on(self, me, observed);
}

// Gives the pending exception to `Task.raised`, and raises it again if that says so.
PyObject* handle_error(PyObject* self, PyObject* me) {
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  if (traceback) PyException_SetTraceback(error, traceback);
  Py_XDECREF(traceback);  // Or its frames' variables would outlast the call's end.
  PyObject* again = call_method(GA_NAME("raised"), self, error, me);
  if (again == Py_True) {
    Py_DECREF(again);
    PyErr_Restore(type, error, PyException_GetTraceback(error));
    return nullptr;
  }
  Py_DECREF(type);
  Py_DECREF(error);
  return again ? (Py_DECREF(again), Py_NewRef(Py_None)) : nullptr;
}

// Takes over `value`. `last` says that this is a runner, and that it takes its next message now.
PyObject* end_with(PyObject* self, PyObject* me, PyObject* value, PyObject* device_work,
                   bool last) {
  if (is_subclass(self, python_layer.task_type) || PyGen_CheckExact(value) ||
      PyCoro_CheckExact(value) || PyAsyncGen_CheckExact(value)) {
    Py_SETREF(value, call_method(GA_NAME("checked"), self, value));
    if (!value) return handle_error(self, me);
  }
  PyObject* ended = forget(self);
  if (ended) {
    Py_CLEAR(ended);
    PyObject* call = Py_NewRef(of(self).call);
    if (device_work != Py_None) {
      if (PyObject_SetAttr(call, GA_NAME("_value"), value) == 0)
        ended = call_method(GA_NAME("_follow"), call, device_work);
    } else if (plain_state(call)) {
      ended = PyBool_FromLong(settle_call(call, value, Py_None, last));
    } else {
      ended = call_method(GA_NAME("_settle"), call, value, Py_None, last ? Py_True : Py_False);
    }
    Py_DECREF(call);
  }
  Py_DECREF(value);
  return ended ? (Py_DECREF(ended), Py_NewRef(Py_None)) : nullptr;
}

PyObject* succeed(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  if (count != 3) return PyErr_Format(PyExc_TypeError, "succeed takes three arguments");
  return end_with(self, args[0], Py_NewRef(args[1]), args[2], false);
}

// False if the call was cancelled, or has expired. -1 with an error set.
int start(PyObject* self) {
  if (of(self).expires_at && now() >= of(self).expires_at) {
    PyObject* outcome = call_method(GA_NAME("expire"), self);
    if (!outcome) return -1;
    Py_DECREF(outcome);
  }
  PyObject* call = of(self).call;
  if (Message* state = plain_state(call)) return state->start();
  PyObject* answer = call_method(GA_NAME("_start"), call);
  if (!answer) return -1;
  bool started = answer == Py_True;
  Py_DECREF(answer);
  return started;
}

PyObject* start_method(PyObject* self, PyObject*) {
  int started = start(self);
  return started < 0 ? nullptr : PyBool_FromLong(started);
}

PyObject* run(PyObject* self, PyObject* me) {
  int on_caller = attribute_is(me, GA_NAME("runner"), Py_None);
  int started = on_caller < 0 ? -1 : start(self);
  if (started <= 0) return started < 0 ? nullptr : Py_NewRef(Py_None);
  PyObject* outcome = is_subclass(self, python_layer.task_type)
                          ? call_method(GA_NAME("perform"), self, me)
                          : perform_on(self, me, true);
  PyObject *value, *device_work;
  if (!outcome || !PyArg_UnpackTuple(outcome, "invoke", 2, 2, &value, &device_work)) {
    Py_XDECREF(outcome);
    return handle_error(self, me);
  }
  Py_INCREF(value);
  Py_INCREF(device_work);
  Py_DECREF(outcome);
  PyObject* ended = end_with(self, me, value, device_work, !on_caller && of(self).outer == Py_None);
  Py_DECREF(device_work);
  return ended;
}

PyMethodDef methods[] = {{"offer", as_method(offer), METH_FASTCALL, nullptr},
                         {"start", start_method, METH_NOARGS, nullptr},
                         {"run", run, METH_O, nullptr},
                         {"perform", as_method(perform), METH_VARARGS | METH_KEYWORDS, nullptr},
                         {"succeed", as_method(succeed), METH_FASTCALL, nullptr},
                         {"forget", forget, METH_NOARGS, nullptr},
                         {}};

#define GA_FIELD(name, kind) {#name, kind, offsetof(TaskBase, name), 0, nullptr}
PyMemberDef members[] = {GA_FIELD(fn, T_OBJECT_EX),        GA_FIELD(args, T_OBJECT_EX),
                         GA_FIELD(kwargs, T_OBJECT_EX),    GA_FIELD(role, T_OBJECT_EX),
                         GA_FIELD(cast, T_OBJECT_EX),      GA_FIELD(timeout, T_OBJECT_EX),
                         GA_FIELD(site, T_OBJECT_EX),      GA_FIELD(call, T_OBJECT_EX),
                         GA_FIELD(name, T_OBJECT_EX),      GA_FIELD(context, T_OBJECT_EX),
                         GA_FIELD(sender, T_OBJECT_EX),    GA_FIELD(entry, T_OBJECT_EX),
                         GA_FIELD(outer, T_OBJECT_EX),     GA_FIELD(batching, T_OBJECT_EX),
                         GA_FIELD(group, T_OBJECT_EX),     GA_FIELD(cost, T_DOUBLE),
                         GA_FIELD(expires_at, T_LONGLONG), GA_FIELD(sent_at, T_LONGLONG),
                         GA_FIELD(started_at, T_LONGLONG), GA_FIELD(priority, T_DOUBLE),
                         GA_FIELD(requests, T_LONGLONG),   GA_FIELD(blocking, T_BOOL),
                         GA_FIELD(waits_in_send, T_BOOL),  GA_FIELD(is_plain, T_BOOL),
                         GA_FIELD(is_ranked, T_BOOL),      GA_FIELD(takes_room, T_BOOL),
                         GA_FIELD(run_limit, T_OBJECT_EX), {}};
#undef GA_FIELD

PyType_Slot slots[] = {{Py_tp_init, reinterpret_cast<void*>(initialise)},
                       {Py_tp_traverse, reinterpret_cast<void*>(traverse_each<references>)},
                       {Py_tp_clear, reinterpret_cast<void*>(clear_each<references>)},
                       {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                       {Py_tp_methods, methods},
                       {Py_tp_members, members},
                       {}};

PyType_Spec spec = {"gpuactors._native.TaskBase", sizeof(TaskBase), 0,
                    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots};

}  // namespace task

void prepare_message(nb::handle given, Message& message) {
  if (!PyObject_TypeCheck(given.ptr(), task::type)) throw nb::type_error("not a Task");
  TaskBase& t = task::of(given.ptr());
  message.priority = t.is_ranked ? std::optional(t.priority) : std::nullopt;
  message.takes_room = t.takes_room;
  message.is_item = t.batching != Py_None;
}

void bind_task(nb::module_& m) {
  task::type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&task::spec));
  if (!task::type) throw nb::python_error();
  m.attr("TaskBase") = nb::handle(task::type);
  m.def(
      "batching_of", [](nb::handle fn) { return nb::steal(task::batching_of(fn.ptr())); },
      nb::arg().none());
  m.def("like_runs", &task::like_runs);
  m.def("take_items", &task::take_items);
  m.def("use_task_module", [](nb::args given) {
    auto keep = [&](int index) { return Py_NewRef(given[index].ptr()); };
    if (given.size() != 9) throw nb::type_error("use_task_module takes nine arguments");
    python_layer = {keep(0), keep(1), keep(2), keep(3), keep(4),
                    keep(5), keep(6), keep(7), keep(8)};
  });
}

}  // namespace ga
