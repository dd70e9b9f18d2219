// Shows a group's calls in torch's flight recorder. Before torch 2.15, rsccl makes the entries.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "rsccl-bridge/src/ffi.rs.h"

namespace rsccl {

class FlightLog;
struct Operation;

// Null unless the user has asked for the recorder.
std::shared_ptr<FlightLog> flightLogFor(const ffi::Group& group);

// An operation with the tensors that its caller passed, which descriptors no longer show.
struct LoggedOperation {
  explicit LoggedOperation(const Operation& operation);

  ffi::Kind kind;
  int64_t peer;
  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> outputs;
};

}  // namespace rsccl
