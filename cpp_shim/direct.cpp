#include "direct.h"

#include <ATen/MemoryOverlap.h>
#include <pybind11/stl.h>

#include "errors.h"

namespace rsccl {
namespace {

using SplitTensor = std::pair<at::Tensor, std::vector<int64_t>>;
using GivenSide = std::variant<std::monostate, at::Tensor, Backend::List, SplitTensor>;
// Python's ReduceOp.MAX is the bare enumerator, which is slow to convert. `...` stands for SUM, and
// spares the usual call pybind's search for either type.
using GivenReduction = std::variant<py::ellipsis, c10d::ReduceOp::RedOpType, c10d::ReduceOp>;

// Indexed by ffi::Kind.
constexpr auto kOpTypes = [] {
  using enum c10d::OpType;
  return std::array{ALLREDUCE,      REDUCE,   BROADCAST, ALLGATHER, GATHER, SCATTER,
                    REDUCE_SCATTER, ALLTOALL, BARRIER,   SEND,      RECV};
}();

// Python asks for these numbers once, so that a call passes no names.
std::map<std::string, uint8_t> operationCodes() {
  std::map<std::string, uint8_t> codes;
  for (uint8_t kind = 0; kind < kOpTypes.size(); ++kind) {
    codes.emplace(ffi::operation_name(ffi::Kind{kind}), kind);
  }
  return codes;
}

uint8_t algorithmCode(const std::string& name) {
  return engine([&] { return ffi::algorithm_code(name); });
}

// The others have no memory of their own; only the dispatcher can unwrap them.
void requirePlain(const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(!tensor.key_set().has(c10::DispatchKey::Python) && !tensor._is_zerotensor(),
                    "rsccl: a Communicator takes plain tensors; unwrap this one first");
}

Side sideOf(const GivenSide& given) {
  Side side;
  if (const auto* tensor = std::get_if<at::Tensor>(&given)) {
    side = Side(*tensor);
  } else if (const auto* list = std::get_if<Backend::List>(&given)) {
    side = Side(*list);
  } else if (const auto* split = std::get_if<SplitTensor>(&given)) {
    side = Side(split->first, split->second);
  }
  std::ranges::for_each(side.tensors, requirePlain);
  return side;
}

Backend::WorkPtr runDirectly(Backend& self, uint8_t operationCode, const GivenSide& input,
                             const GivenSide& output, const GivenReduction& reduction,
                             std::optional<int64_t> peer, int tag, uint8_t algorithm, bool isAsync,
                             bool wantsWork) {
  const ffi::Kind kind{operationCode};
  const auto type = kOpTypes.at(operationCode);
  c10d::ReduceOp reduce;
  if (const auto* bare = std::get_if<c10d::ReduceOp::RedOpType>(&reduction)) {
    reduce.op_ = *bare;
  } else if (const auto* whole = std::get_if<c10d::ReduceOp>(&reduction)) {
    reduce = *whole;
  }
  Operation operation{kind, sideOf(input), sideOf(output), &reduce, peer, tag, algorithm};
  const auto *from = std::get_if<at::Tensor>(&input), *to = std::get_if<at::Tensor>(&output);
  if (from && to && from->is_same(*to)) {
    operation.input = operation.output;
    if (kind == ffi::Kind::AllReduce && to->is_sparse()) {
      Backend::List tensors{*to};
      return self.allreduce_sparse(tensors, {.reduceOp = reduce, .asyncOp = isAsync});
    }
  }
  return self.run(operation, {.type = type, .isAsync = isAsync, .wantsWork = wantsWork});
}

// Any other tensor is staged, so that no receive writes its memory while a send reads it.
bool isUsedInPlace(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested() && tensor.is_contiguous();
}

// A send reads what its tensor held before the batch, even if one of the receives replaces that.
void copyOverwrittenInputs(Backend::List& inputs, const Backend::List& outputs) {
  const auto bytesOf = [](const at::Tensor& tensor) {
    const auto start = reinterpret_cast<size_t>(tensor.const_data_ptr());
    return std::pair(start, start + tensor.nbytes());
  };
  std::vector<std::pair<size_t, size_t>> written;
  for (const auto& output : outputs) {
    if (isUsedInPlace(output)) {
      written.push_back(bytesOf(output));
    }
  }
  for (auto& input : inputs) {
    const auto overlaps = [&](const auto& range) {
      return bytesOf(input).first < range.second && range.first < bytesOf(input).second;
    };
    if (isUsedInPlace(input) && std::ranges::any_of(written, overlaps)) {
      input = input.detach().clone();
    }
  }
}

Backend::WorkPtr sendAndReceive(Backend& self, Backend::List inputs, const Backend::List& outputs,
                                const std::vector<int64_t>& targets,
                                const std::vector<int64_t>& sources, int tag, bool isAsync,
                                bool wantsWork) {
  std::ranges::for_each(inputs, requirePlain);
  std::ranges::for_each(outputs, requirePlain);
  copyOverwrittenInputs(inputs, outputs);
  std::vector<Operation> operations;
  for (size_t index = 0; index < inputs.size(); ++index) {
    operations.push_back({ffi::Kind::Send, inputs[index], {}, nullptr, targets.at(index), tag});
  }
  for (size_t index = 0; index < outputs.size(); ++index) {
    operations.push_back({ffi::Kind::Recv, {}, outputs[index], nullptr, sources.at(index), tag});
  }
  return self.run(operations,
                  {.type = c10d::OpType::COALESCED, .isAsync = isAsync, .wantsWork = wantsWork});
}

// The step of error feedback: `input` is left holding what this rank's rounding lost.
Backend::WorkPtr allReduceKeepingLoss(Backend& self, const at::Tensor& input,
                                      const at::Tensor& output, uint8_t algorithm) {
  // Otherwise the loss would go to a copy of the input.
  TORCH_CHECK_VALUE(input.is_contiguous() && !input.is_alias_of(output),
                    "rsccl: error feedback needs a contiguous input apart from the output");
  const c10d::ReduceOp sum;
  Operation operation{ffi::Kind::AllReduce, input, output, &sum};
  operation.algorithm = algorithm;
  operation.keepsLoss = true;
  return self.run(operation, {.type = c10d::OpType::ALLREDUCE, .isAsync = true});
}

// Says whether it has made the call. The CPU's has no kernel, and is left to the caller.
bool allReduceRmsNorm(Backend& self, const at::Tensor& x, const at::Tensor& residual,
                      const at::Tensor& weight, double epsilon) {
  constexpr auto kName = "rsccl: all_reduce_rms_norm: ";
  TORCH_CHECK_VALUE(x.dim() > 0 && residual.sizes() == x.sizes() &&
                        weight.sizes() == x.sizes().slice(x.dim() - 1),
                    kName, "x has shape ", x.sizes(),
                    ", so the residual must have the same and the weight its last axis, not ",
                    residual.sizes(), " and ", weight.sizes());
  TORCH_CHECK_VALUE(epsilon >= 0, kName, "eps is ", epsilon, ", and must be zero or more");
  for (const auto& [one, other] :
       {std::tie(x, residual), std::tie(residual, weight), std::tie(weight, x)}) {
    requirePlain(one);
    const auto dtype = one.scalar_type();
    TORCH_CHECK_VALUE(dtype == other.scalar_type() && one.device() == other.device(), kName,
                      "the three tensors must have one dtype and one device");
    TORCH_CHECK_VALUE(dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16, kName,
                      "it takes float32, float16 and bfloat16, not ", dtype);
    const auto overlap = at::get_overlap_status(one, other);
    TORCH_CHECK_VALUE(one.numel() == 0 || (overlap != at::MemOverlapStatus::Full &&
                                           overlap != at::MemOverlapStatus::Partial),
                      kName, "the three tensors must not overlap");
  }
  if (!x.is_cuda()) {
    return false;
  }
  const c10d::ReduceOp sum;
  const Norm norm{residual, weight, epsilon};
  Operation operation{ffi::Kind::AllReduce, x, x, &sum};
  operation.norm = &norm;
  self.run(operation, {.type = c10d::OpType::ALLREDUCE, .isAsync = false});
  return true;
}

size_t collectiveStream(Backend& self, int device) {
  return engine([&] { return self.group().gpu_stream(device); });
}

}  // namespace

void addDirectCalls(py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>& backend) {
  using WithoutGil = py::call_guard<py::gil_scoped_release>;
  backend.def_static("_operation_codes", operationCodes)
      .def_static("_algorithm_code", algorithmCode)
      .def("_run", runDirectly, WithoutGil())
      .def("_send_recv", sendAndReceive, WithoutGil())
      .def("_all_reduce_keeping_loss", allReduceKeepingLoss, WithoutGil())
      .def("_all_reduce_rms_norm", allReduceRmsNorm, WithoutGil())
      .def("_stream", collectiveStream, WithoutGil())
      .def("_gpu", [](Backend& self) { return self.group().gpu(); });
}

}  // namespace rsccl
