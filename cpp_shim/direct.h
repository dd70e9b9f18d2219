// What rsccl.Communicator calls, past torch's dispatcher.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include "backend.h"

namespace rsccl {

void addDirectCalls(py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>& backend);

}  // namespace rsccl
