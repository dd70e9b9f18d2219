#include "errors.h"

#include <c10/util/Exception.h>
#include <pybind11/pybind11.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <utility>

namespace rsccl {
namespace {
thread_local std::exception_ptr pendingInterrupt;
}

// Only SIGINT's handler runs here. Others, such as those that save a checkpoint on SIGTERM, call
// collectives themselves and must wait until this one is over.
bool CtrlC::isRequested() const {
  if (syscall(SYS_gettid) != getpid() || !Py_IsInitialized()) {
    return false;
  }
  pybind11::gil_scoped_acquire gil;
  if (!PyOS_InterruptOccurred()) {
    return false;
  }
  // Asking cleared the signal.
  PyErr_SetInterrupt();
  if (PyErr_CheckSignals() == 0) {
    return false;
  }
  pendingInterrupt = std::make_exception_ptr(pybind11::error_already_set());
  return true;
}

void raiseInterrupt() {
  if (pendingInterrupt) {
    std::rethrow_exception(std::exchange(pendingInterrupt, nullptr));
  }
}

void raise(const rust::Error& error) {
  raiseInterrupt();
  const std::string message = std::string("rsccl: ") + (error.what() + 1);
  switch (static_cast<ffi::Category>(error.what()[0])) {
    case ffi::Category::Argument:
      throw c10::ValueError(message);
    case ffi::Category::Store:
      throw c10::DistStoreError(message);
    default:
      throw c10::DistBackendError(message);
  }
}

}  // namespace rsccl
