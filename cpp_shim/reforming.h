// What Python needs in order to re-form, suspend and resume a group under any torch.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include "backend.h"

namespace rsccl {

void addReforming(py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>& backend);

}  // namespace rsccl
