// Turns the tensors of one call into descriptors. The engine sees only contiguous memory, so any
// other tensor is staged through a copy.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <optional>
#include <torch/csrc/distributed/c10d/Types.hpp>

#include "flight_recorder.h"
#include "rsccl-bridge/src/ffi.rs.h"

namespace rsccl {

using Tensors = c10::SmallVector<at::Tensor, 2>;
// A list for the ranks of one host fits without an allocation.
using Storages = c10::SmallVector<c10::Storage, 8>;

// One tensor, a tensor for each rank, or one tensor that `splits` divides by rows.
struct Side {
  Side() = default;
  Side(const at::Tensor& tensor, at::IntArrayRef splits = {}) : tensors(tensor), splits(splits) {}
  Side(const std::vector<at::Tensor>& list) : tensors(list), isList(true) {}

  at::TensorList tensors;
  at::IntArrayRef splits;
  bool isList = false;
};

struct Norm {
  const at::Tensor &residual, &weight;
  double epsilon;
};

struct Operation {
  ffi::Kind kind;
  Side input;
  Side output;
  const c10d::ReduceOp* reduce = nullptr;
  std::optional<int64_t> peer;
  int tag = 0;
  // From ffi::algorithm_code.
  uint8_t algorithm = 0;
  // A quantized all-reduce replaces its input with what rounding lost.
  bool keepsLoss = false;
  // For an all-reduce in place.
  const Norm* norm = nullptr;
};

// What a call needs until it is over. A tensor can be given other memory meanwhile, as by
// `x.data = other`, so it is the storages that keep the memory alive.
struct StashedTensors {
  // Gives the staged outputs their values.
  void copyBack() const;

  Tensors results;
  Storages resultMemory;
  // That of the inputs, the staging copies and the scratch space.
  Storages otherMemory;
  // For each staged output, a view of it as it was passed, and its staging copy.
  c10::SmallVector<std::pair<at::Tensor, at::Tensor>, 0> staged;
};

class Batch final : public ffi::Scratch {
 public:
  void add(const Operation& operation);
  size_t allocate(size_t bytes) const override;

  c10::SmallVector<ffi::Descriptor, 1> descriptors;
  c10::SmallVector<ffi::Span, 2> spans;
  // That of the tensors, if there are any.
  std::optional<c10::Device> device;
  mutable StashedTensors stashed;
  // What torch's flight recorder has yet to see.
  std::vector<LoggedOperation> logged;
  // For the profiler.
  Tensors readOnly;

 private:
  enum class Use { Read, Write, Both };

  ffi::Side addSide(const Operation& operation, const Side& side, at::ScalarType dtype, Use use);
  size_t addressOf(const Operation& operation, const at::Tensor& tensor, Use use);
  void setFactor(ffi::Descriptor& descriptor, const c10d::ReduceOp& reduce, at::ScalarType dtype);
};

}  // namespace rsccl
