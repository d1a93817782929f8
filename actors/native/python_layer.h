// What native calls and tasks use of the Python above them. _task.py fills it in as it is imported.
//
// Code that runs Python holds only raw references. A finalising interpreter ends a daemon thread
// by unwinding it, and a destructor would then touch objects without the GIL.
#pragma once

#include <Python.h>

namespace ga {

struct PythonLayer {
  PyObject* module = nullptr;  // _task.py, for its `observer`.
  PyObject *call_type, *task_type, *call_role, *internal_role;
  PyObject *thread_local_storage, *this_thread, *name_of, *nothing;
};
inline PythonLayer python_layer;

// The interned string of an attribute's name.
#define GA_NAME(text)                                               \
  ([] {                                                             \
    static PyObject* const name = PyUnicode_InternFromString(text); \
    return name;                                                    \
  }())

template <class... Args>
PyObject* call_method(PyObject* name, PyObject* self, Args... args) {
  PyObject* stack[] = {self, args...};
  return PyObject_VectorcallMethod(name, stack, 1 + sizeof...(args), nullptr);
}

template <class F>
PyCFunction as_method(F* function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function));
}

// The collector's slots, for a type whose `references(self)` are the addresses of its objects.
template <auto references>
int traverse_each(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  for (PyObject** field : references(self)) Py_VISIT(*field);
  return 0;
}

template <auto references>
int clear_each(PyObject* self) {
  for (PyObject** field : references(self)) Py_CLEAR(*field);
  return 0;
}

// Whether an attribute is that very object. -1 with an error set.
inline int attribute_is(PyObject* object, PyObject* name, PyObject* expected) {
  PyObject* value = PyObject_GetAttr(object, name);
  if (!value) return -1;
  bool same = value == expected;
  Py_DECREF(value);
  return same;
}

// A new reference to this thread's ThreadState, or null with an error set.
inline PyObject* this_thread_state() {
  PyObject* known = PyObject_GetAttr(python_layer.thread_local_storage, GA_NAME("thread_state"));
  if (known || !PyErr_ExceptionMatches(PyExc_AttributeError)) return known;
  PyErr_Clear();
  return PyObject_CallNoArgs(python_layer.this_thread);
}

// ThreadState.is_outside, without its frame. -1 with an error set.
inline int is_outside(PyObject* thread_state) {
  int in_no_call = attribute_is(thread_state, GA_NAME("task"), Py_None);
  if (in_no_call <= 0) return in_no_call;
  return attribute_is(thread_state, GA_NAME("is_library_thread"), Py_False);
}

}  // namespace ga
