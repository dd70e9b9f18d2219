// What torch.profiler, NVTX and execution traces see of a call.
#include <torch/csrc/distributed/c10d/ParamCommsUtils.hpp>

#include "backend.h"

namespace rsccl {
namespace {

std::vector<int64_t> countsOf(const Batch& batch, const ffi::Side& side) {
  std::vector<int64_t> counts;
  for (size_t index = side.first; index < side.first + side.length; ++index) {
    counts.push_back(static_cast<int64_t>(batch.spans[index].count));
  }
  return counts;
}

int64_t totalOf(const Batch& batch, ffi::Side ffi::Descriptor::* side) {
  int64_t total = 0;
  for (const auto& descriptor : batch.descriptors) {
    for (const int64_t count : countsOf(batch, descriptor.*side)) {
      total += count;
    }
  }
  return total;
}

// The first rank and the step, or -1 for both if the ranks are not evenly spaced.
std::pair<int, int> spacingOf(const std::vector<uint64_t>& ranks) {
  const auto stride = ranks.size() > 1 ? static_cast<int>(ranks[1] - ranks[0]) : 1;
  for (size_t index = 0; index < ranks.size(); ++index) {
    if (stride < 0 || ranks[index] != ranks[0] + index * stride) {
      return {-1, -1};
    }
  }
  return {static_cast<int>(ranks[0]), stride};
}

}  // namespace

// Trace analysers read a call's group and sizes from the event that torch's nccl backend emits.
Backend::WorkPtr Backend::submitProfiled(Batch& batch, const CallOptions& callOptions,
                                         at::StepCallbacks callbacks) {
  const auto& first = batch.descriptors[0];
  const std::string name(ffi::operation_name(first.kind));
  const auto& results = batch.stashed.results;
  const auto& shown = batch.readOnly.empty() ? results : batch.readOnly;
  const std::vector<at::Tensor> inputs(shown.begin(), shown.end());
  const std::vector<at::Tensor> outputs(results.begin(), results.end());
  const auto splitsOf = [&](const ffi::Side& side) {
    return side.per_rank ? countsOf(batch, side) : std::vector<int64_t>();
  };
  const bool isPointToPoint = first.kind == ffi::Kind::Send || first.kind == ffi::Kind::Recv;
  const auto [start, stride] = spacingOf(options_->global_ranks_in_group);
  RECORD_PARAM_COMMS_DATA(
      std::make_tuple(static_cast<int64_t>(getSequenceNumberForGroup()) + 1, isPointToPoint),
      std::make_tuple(getGroupUid(), getGroupDesc()), inputs, outputs, getRank(),
      std::string(first.kind == ffi::Kind::AllReduce ? "allreduce" : name),
      totalOf(batch, &ffi::Descriptor::input), totalOf(batch, &ffi::Descriptor::output),
      inputs.empty() ? at::kByte : inputs[0].scalar_type(), splitsOf(first.input),
      splitsOf(first.output), start, stride, getSize());

  auto range = std::make_unique<at::RecordFunction>(std::move(callbacks));
  const bool takesAnySource = first.kind == ffi::Kind::Recv && !first.has_peer;
  const std::vector<c10::IValue> values(inputs.begin(), inputs.end());
  range->_setAsync();
  range->before(name_ + ":" + (takesAnySource ? "recvAnySource" : name),
                c10::ArrayRef<const c10::IValue>(values.data(), values.size()));
  return launch(batch, callOptions, std::move(range));
}

bool Work::waitProfiled(std::chrono::milliseconds timeout) {
  const std::vector<int64_t> noSplits;
  RECORD_PARAM_COMMS(std::make_tuple(static_cast<int64_t>(getSequencenumber()), false),
                     std::make_tuple(std::string(), std::string()), -1, "wait", 0, 0, at::kByte,
                     noSplits, noSplits, -1, -1, 1);
  return await(timeout);
}

}  // namespace rsccl
