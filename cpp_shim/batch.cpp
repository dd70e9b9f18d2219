#include "batch.h"

#include <ATen/ATen.h>

#include <array>
#include <atomic>

#include "copies.h"
#include "errors.h"

#define RSCCL_REQUIRE(condition, ...) \
  TORCH_CHECK_VALUE(condition, "rsccl: ", ffi::operation_name(operation.kind), ": ", __VA_ARGS__)

namespace rsccl {
namespace {

static_assert(c10d::ReduceOp::AVG == 1 && c10d::ReduceOp::PREMUL_SUM == 8);

uint8_t dtypeCode(at::ScalarType dtype) {
  // One more than the code, so that zero means not asked yet.
  static std::array<std::atomic<uint8_t>, c10::NumScalarTypes> known;
  auto& code = known[static_cast<size_t>(dtype)];
  if (code.load(std::memory_order_relaxed) == 0) {
    const std::string name(c10::getDtypeNames(dtype).first);
    code = 1 + engine([&] { return ffi::dtype_code(name, c10::elementSize(dtype)); });
  }
  return code.load(std::memory_order_relaxed) - 1;
}

rust::Slice<const int64_t> slice(at::IntArrayRef numbers) {
  return {numbers.data(), numbers.size()};
}

}  // namespace

void StashedTensors::copyBack() const {
  for (const auto& [output, staging] : staged) {
    copyValues(output, staging);
  }
}

void Batch::add(const Operation& operation) {
  const auto &inputs = operation.input.tensors, &outputs = operation.output.tensors;
  const auto& some = inputs.empty() ? outputs : inputs;
  const auto dtype = some.empty() ? at::kByte : some[0].scalar_type();
  ffi::Descriptor descriptor{.kind = operation.kind,
                             .dtype = dtypeCode(dtype),
                             .algorithm = operation.algorithm,
                             .keeps_loss = operation.keepsLoss,
                             .has_peer = operation.peer.has_value(),
                             .tag = operation.tag,
                             .peer = operation.peer.value_or(0),
                             .factor = 1};
  // Only the forms that take one tensor pass the very same object for both sides.
  if (!inputs.empty() && inputs.data() == outputs.data()) {
    const Use use = operation.kind == ffi::Kind::Broadcast ? Use::Read : Use::Both;
    descriptor.input = descriptor.output = addSide(operation, operation.output, dtype, use);
  } else {
    descriptor.input = addSide(operation, operation.input, dtype, Use::Read);
    descriptor.output = addSide(operation, operation.output, dtype, Use::Write);
  }
  if (const Norm* norm = operation.norm) {
    addSide(operation, norm->residual, dtype, Use::Both);
    addSide(operation, norm->weight, dtype, Use::Read);
    descriptor.has_norm = true;
    descriptor.factor = norm->epsilon;
  }
  if (operation.reduce != nullptr) {
    RSCCL_REQUIRE(operation.reduce->op_ <= c10d::ReduceOp::PREMUL_SUM, "the reduction is unknown");
    descriptor.reduce = operation.reduce->op_;
    if (operation.reduce->op_ == c10d::ReduceOp::PREMUL_SUM) {
      setFactor(descriptor, *operation.reduce, dtype);
    }
  }
  const bool hasOutputs = !outputs.empty();
  stashed.results.append((hasOutputs ? outputs : inputs).begin(),
                         (hasOutputs ? outputs : inputs).end());
  descriptors.push_back(descriptor);
}

ffi::Side Batch::addSide(const Operation& operation, const Side& side, at::ScalarType dtype,
                         Use use) {
  const size_t first = spans.size();
  for (const auto& tensor : side.tensors) {
    RSCCL_REQUIRE(tensor.layout() == at::kStrided && !tensor.is_nested(),
                  "only all_reduce takes a tensor that is not dense, and only a sparse COO one");
    RSCCL_REQUIRE(tensor.scalar_type() == dtype, "the tensors mix ", dtype, " and ",
                  tensor.scalar_type());
    device = device.value_or(tensor.device());
    RSCCL_REQUIRE(tensor.device() == device, "the tensors mix ", *device, " and ", tensor.device());
    RSCCL_REQUIRE(device->is_cpu() || device->is_cuda(), *device, " is neither CPU nor CUDA");
    spans.push_back({addressOf(operation, tensor, use), static_cast<size_t>(tensor.numel())});
  }
  if (!side.splits.empty()) {
    const auto& tensor = side.tensors[0];
    const int64_t rows = tensor.dim() > 0 ? tensor.size(0) : 1;
    const auto whole = spans.back();
    spans.resize(first + side.splits.size());
    engine([&] {
      ffi::split_rows(operation.kind, whole, tensor.itemsize(), rows, slice(side.splits),
                      {spans.data() + first, side.splits.size()});
    });
  }
  return {first, spans.size() - first, side.isList || !side.splits.empty()};
}

size_t Batch::addressOf(const Operation& operation, const at::Tensor& tensor, Use use) {
  if (use == Use::Read) {
    readOnly.push_back(tensor);
  }
  if (tensor.numel() == 0) {
    return 0;
  }
  const bool isContiguous = tensor.is_contiguous();
  const size_t extent =
      isContiguous ? tensor.numel() : ffi::extent(slice(tensor.sizes()), slice(tensor.strides()));
  RSCCL_REQUIRE((tensor.storage_offset() + extent) * tensor.itemsize() <= tensor.storage().nbytes(),
                "a tensor's storage was freed or shrunk");
  const auto addr = reinterpret_cast<size_t>(use == Use::Read ? tensor.const_data_ptr()
                                                              : tensor.mutable_data_ptr());
  const bool isAligned = (addr & (std::min<size_t>(tensor.itemsize(), 8) - 1)) == 0;
  if (isContiguous && isAligned && !tensor.is_conj() && !tensor.is_neg()) {
    (use == Use::Read ? stashed.otherMemory : stashed.resultMemory).push_back(tensor.storage());
    return addr;
  }
  const auto staging = at::empty(tensor.sizes(), tensor.options());
  if (use != Use::Read) {
    RSCCL_REQUIRE(!ffi::overlaps_itself(slice(tensor.sizes()), slice(tensor.strides())),
                  "an output of shape ", tensor.sizes(), " and strides ", tensor.strides(),
                  " overlaps itself; clone() it first");
    stashed.staged.emplace_back(tensor.tensor_data(), staging);
    stashed.resultMemory.push_back(tensor.storage());
    if (tensor.is_cuda()) {
      loadCopyKernels(tensor, staging);
    }
  }
  if (use != Use::Write) {
    copyValues(staging, tensor);
  }
  stashed.otherMemory.push_back(staging.storage());
  return reinterpret_cast<size_t>(staging.mutable_data_ptr());
}

void Batch::setFactor(ffi::Descriptor& descriptor, const c10d::ReduceOp& reduce,
                      at::ScalarType dtype) {
  const auto* given = dynamic_cast<c10d::NCCLPreMulSumSupplement*>(reduce.supplement_.get());
  TORCH_CHECK_VALUE(given != nullptr, "rsccl: PREMUL_SUM was given no factor");
  const at::Tensor& factor = given->tensor_factor;
  const auto real = c10::toRealValueType(dtype);
  if (!factor.defined()) {
    descriptor.factor = given->double_factor;
  } else if (factor.is_cuda() && factor.device() == device && c10::elementSize(real) > 1) {
    // Reading it here would wait for the GPU.
    const auto converted = factor.detach().to(real);
    stashed.otherMemory.push_back(converted.storage());
    descriptor.factor_addr = reinterpret_cast<size_t>(converted.const_data_ptr());
  } else {
    descriptor.factor = factor.item<double>();
  }
}

size_t Batch::allocate(size_t bytes) const {
  const auto options = at::TensorOptions(at::kByte).device(device.value_or(at::kCPU));
  stashed.otherMemory.push_back(at::empty({static_cast<int64_t>(bytes)}, options).storage());
  return reinterpret_cast<size_t>(stashed.otherMemory.back().mutable_data());
}

}  // namespace rsccl
