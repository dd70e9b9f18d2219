#include "callers.h"

#include <utility>

#include "fronting.h"

namespace rsccl {
namespace {

thread_local bool isWorkWanted = false;
PyObject* torchsGlobals = nullptr;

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
  return inFrontOf(method, callMethod);
}

}  // namespace rsccl
