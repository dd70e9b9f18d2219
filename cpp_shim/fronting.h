// Puts a function of the shim in front of one of torch's Python methods. It uses Python's own
// interface, since pybind11's dispatch costs more than the engine's whole part in a small call.
#pragma once

#include <pybind11/pybind11.h>

namespace rsccl {

// As METH_FASTCALL | METH_KEYWORDS. `original` is the function behind it.
using Front = PyObject* (*)(PyObject* original, PyObject* const* arguments, Py_ssize_t count,
                            PyObject* keywords);

// A method with the name and documentation of `method`. One that another library has wrapped in
// Python is left as it is.
inline pybind11::object inFrontOf(const pybind11::object& method, Front front) {
  namespace py = pybind11;
  PyObject* function = py::detail::get_function(method).ptr();
  if (!PyCFunction_Check(function)) {
    return method;
  }
  // It lasts as long as the process.
  auto* definition = new PyMethodDef(*reinterpret_cast<PyCFunctionObject*>(function)->m_ml);
  definition->ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(front));
  definition->ml_flags = METH_FASTCALL | METH_KEYWORDS;
  const auto wrapper = py::reinterpret_steal<py::object>(PyCFunction_New(definition, function));
  return py::reinterpret_steal<py::object>(PyInstanceMethod_New(wrapper.ptr()));
}

}  // namespace rsccl
