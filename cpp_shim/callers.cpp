#include "callers.h"

#include <utility>

namespace rsccl {
namespace {

thread_local bool isWorkWanted = false;
PyObject* torchsGlobals = nullptr;

// On Python's own interface, since pybind11's dispatch would cost what this is to save.
PyObject* callMethod(PyObject* method, PyObject* const* arguments, Py_ssize_t count,
                     PyObject* keywords) {
  if (PyEval_GetGlobals() == torchsGlobals) {
    return PyObject_Vectorcall(method, arguments, count, keywords);
  }
  const bool wasWanted = std::exchange(isWorkWanted, true);
  PyObject* result = PyObject_Vectorcall(method, arguments, count, keywords);
  isWorkWanted = wasWanted;
  return result;
}

}  // namespace

bool callerWantsWork() { return isWorkWanted; }

pybind11::object wantingWork(const pybind11::object& method) {
  namespace py = pybind11;
  torchsGlobals = PyModule_GetDict(py::module_::import("torch.distributed.distributed_c10d").ptr());
  PyObject* function = py::detail::get_function(method).ptr();
  if (!PyCFunction_Check(function)) {
    return method;  // Another library has wrapped it in Python, and so is its caller.
  }
  // It has the name and documentation of `method`, and lasts as long as the process.
  auto* definition = new PyMethodDef(*reinterpret_cast<PyCFunctionObject*>(function)->m_ml);
  definition->ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(callMethod));
  definition->ml_flags = METH_FASTCALL | METH_KEYWORDS;
  const auto wrapper = py::reinterpret_steal<py::object>(PyCFunction_New(definition, function));
  return py::reinterpret_steal<py::object>(PyInstanceMethod_New(wrapper.ptr()));
}

}  // namespace rsccl
