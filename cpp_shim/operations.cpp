// Each of torch's operations as descriptors.
#include <ATen/Context.h>

#include "backend.h"
#include "errors.h"

namespace rsccl {
namespace {

using c10d::OpType;
using ffi::Kind;

// Torch's signatures allow several tensors a rank, which its Python functions no longer pass.
template <typename T>
const T& only(const std::vector<T>& items) {
  TORCH_CHECK_VALUE(items.size() == 1, "rsccl: expected one tensor a rank, but got ", items.size());
  return items[0];
}

std::vector<Operation> pairUp(Kind kind, const Backend::List& inputs, const Backend::List& outputs,
                              const c10d::ReduceOp* reduce = nullptr) {
  TORCH_CHECK_VALUE(inputs.size() == outputs.size(), "rsccl: ", ffi::operation_name(kind), ": ",
                    inputs.size(), " inputs were given with ", outputs.size(), " outputs");
  std::vector<Operation> operations;
  for (size_t index = 0; index < inputs.size(); ++index) {
    operations.push_back({kind, inputs[index], outputs[index], reduce});
  }
  return operations;
}

}  // namespace

Backend::WorkPtr Backend::allreduce(List& tensors, const c10d::AllreduceOptions& opts) {
  const auto& tensor = only(tensors);
  if (tensor.is_sparse()) {
    return allreduce_sparse(tensors, opts);
  }
  return run(Operation{Kind::AllReduce, tensor, tensor, &opts.reduceOp},
             {OpType::ALLREDUCE, opts.asyncOp, opts.timeout});
}

Backend::WorkPtr Backend::allreduce_coalesced(List& tensors,
                                              const c10d::AllreduceCoalescedOptions& opts) {
  return run(pairUp(Kind::AllReduce, tensors, tensors, &opts.reduceOp),
             {OpType::ALLREDUCE_COALESCED, opts.asyncOp, opts.timeout});
}

Backend::WorkPtr Backend::reduce(List& tensors, const c10d::ReduceOptions& opts) {
  const auto& tensor = only(tensors);
  const Side output = opts.rootRank == rank_ ? Side(tensor) : Side();
  return run(Operation{Kind::Reduce, tensor, output, &opts.reduceOp, opts.rootRank},
             {OpType::REDUCE, opts.asyncOp, opts.timeout});
}

Backend::WorkPtr Backend::broadcast(List& tensors, const c10d::BroadcastOptions& opts) {
  const auto& tensor = only(tensors);
  const Side input = opts.rootRank == rank_ ? Side(tensor) : Side();
  return run(Operation{Kind::Broadcast, input, tensor, nullptr, opts.rootRank},
             {OpType::BROADCAST, opts.asyncOp, opts.timeout});
}

Backend::WorkPtr Backend::allgather(Lists& outputs, List& inputs,
                                    const c10d::AllgatherOptions& opts) {
  return run(Operation{Kind::AllGather, only(inputs), only(outputs)},
             {OpType::ALLGATHER, opts.asyncOp, opts.timeout});
}

Backend::WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                          const c10d::AllgatherOptions& opts) {
  return run(Operation{Kind::AllGather, input, output},
             {OpType::_ALLGATHER_BASE, opts.asyncOp, opts.timeout});
}

// The outputs come as one list for each rank, with a tensor for each input.
Backend::WorkPtr Backend::allgather_coalesced(Lists& outputs, List& inputs,
                                              const c10d::AllgatherOptions& opts) {
  Lists byInput(inputs.size());
  for (const auto& ofRank : outputs) {
    TORCH_CHECK_VALUE(ofRank.size() == inputs.size(), "rsccl: all_gather: a rank has ",
                      ofRank.size(), " outputs for ", inputs.size(), " inputs");
    for (size_t index = 0; index < inputs.size(); ++index) {
      byInput[index].push_back(ofRank[index]);
    }
  }
  std::vector<Operation> operations;
  for (size_t index = 0; index < inputs.size(); ++index) {
    operations.push_back({Kind::AllGather, inputs[index], byInput[index]});
  }
  return run(operations, {OpType::ALLGATHER_COALESCED, opts.asyncOp, opts.timeout});
}

Backend::WorkPtr Backend::allgather_into_tensor_coalesced(List& outputs, List& inputs,
                                                          const c10d::AllgatherOptions& opts) {
  return run(pairUp(Kind::AllGather, inputs, outputs),
             {OpType::COALESCED, opts.asyncOp, opts.timeout});
}

Backend::WorkPtr Backend::gather(Lists& outputs, List& inputs, const c10d::GatherOptions& opts) {
  const Side output = opts.rootRank == rank_ ? Side(only(outputs)) : Side();
  return run(Operation{Kind::Gather, only(inputs), output, nullptr, opts.rootRank},
             {OpType::GATHER, opts.asyncOp, opts.timeout});
}

Backend::WorkPtr Backend::gather_single(at::Tensor& whole, at::Tensor& input,
                                        const c10d::GatherOptions& opts) {
  const Side output = opts.rootRank == rank_ ? Side(whole) : Side();
  return run(Operation{Kind::Gather, input, output, nullptr, opts.rootRank},
             {OpType::GATHER, opts.asyncOp, opts.timeout});
}

Backend::WorkPtr Backend::scatter(List& outputs, Lists& inputs, const c10d::ScatterOptions& opts) {
  const Side input = opts.rootRank == rank_ ? Side(only(inputs)) : Side();
  return run(Operation{Kind::Scatter, input, only(outputs), nullptr, opts.rootRank},
             {OpType::SCATTER, opts.asyncOp, opts.timeout});
}

Backend::WorkPtr Backend::reduce_scatter(List& outputs, Lists& inputs,
                                         const c10d::ReduceScatterOptions& opts) {
  return run(Operation{Kind::ReduceScatter, only(inputs), only(outputs), &opts.reduceOp},
             {OpType::REDUCE_SCATTER, opts.asyncOp, opts.timeout});
}

Backend::WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                               const c10d::ReduceScatterOptions& opts) {
  return run(Operation{Kind::ReduceScatter, input, output, &opts.reduceOp},
             {OpType::_REDUCE_SCATTER_BASE, opts.asyncOp, opts.timeout});
}

Backend::WorkPtr Backend::reduce_scatter_tensor_coalesced(List& outputs, List& inputs,
                                                          const c10d::ReduceScatterOptions& opts) {
  return run(pairUp(Kind::ReduceScatter, inputs, outputs, &opts.reduceOp),
             {OpType::COALESCED, opts.asyncOp, opts.timeout});
}

Backend::WorkPtr Backend::alltoall(List& outputs, List& inputs, const c10d::AllToAllOptions& opts) {
  return run(Operation{Kind::AllToAll, inputs, outputs},
             {OpType::ALLTOALL, opts.asyncOp, opts.timeout});
}

Backend::WorkPtr Backend::alltoall_base(at::Tensor& output, at::Tensor& input,
                                        std::vector<int64_t>& outputSplits,
                                        std::vector<int64_t>& inputSplits,
                                        const c10d::AllToAllOptions& opts) {
  return run(Operation{Kind::AllToAll, {input, inputSplits}, {output, outputSplits}},
             {OpType::ALLTOALL_BASE, opts.asyncOp, opts.timeout});
}

Backend::WorkPtr Backend::send(List& tensors, int peer, int tag) {
  return run(Operation{Kind::Send, only(tensors), {}, nullptr, peer, tag}, {OpType::SEND, true});
}

Backend::WorkPtr Backend::recv(List& tensors, int peer, int tag) {
  return run(Operation{Kind::Recv, {}, only(tensors), nullptr, peer, tag}, {OpType::RECV, true});
}

Backend::WorkPtr Backend::recvAnysource(List& tensors, int tag) {
  return run(Operation{Kind::Recv, {}, only(tensors), nullptr, std::nullopt, tag},
             {OpType::RECVANYSOURCE, true});
}

// Programs written for nccl make a barrier on a named GPU to have the group connect there.
std::optional<at::Device> Backend::deviceToConnect(const c10d::BarrierOptions& opts) {
  auto device = options_->lazyInit ? getBoundDeviceId() : std::nullopt;
  // Without a GPU, torch passes on the numbers all the same.
  if (!opts.device_ids.empty() && name_ != "gloo" && at::hasCUDA()) {
    device = at::Device(at::kCUDA, static_cast<c10::DeviceIndex>(opts.device_ids[0]));
  }
  return device && device->is_cuda() && group_->gpu() < 0 ? device : std::nullopt;
}

Backend::WorkPtr Backend::barrier(const c10d::BarrierOptions& opts) {
  const auto device = deviceToConnect(opts);
  if (device) {
    // The engine's barrier waits only for a GPU that the group has used.
    currentStream(*device).synchronize();
  }
  // Meeting comes first, because it names the ranks that are missing.
  auto work = runNow(Operation{Kind::Barrier}, {OpType::BARRIER, opts.asyncOp, opts.timeout});
  // Connecting takes all ranks, and some may have named no GPU. That is slow to learn, so it is
  // asked once.
  if (device && !opts.asyncOp && !hasOfferedToConnect_.exchange(true) &&
      engine([&] { return group_->is_unanimous(); })) {
    connect(*device);
  }
  return work;
}

// Every barrier names all the ranks that did not come.
void Backend::monitoredBarrier(const c10d::BarrierOptions& opts, bool waitAllRanks) {
  const auto timeout = opts.timeout.count() == 0 ? Milliseconds(1) : opts.timeout;
  try {
    runNow(Operation{Kind::Barrier}, {OpType::BARRIER, false, timeout});
  } catch (const c10::DistBackendError& error) {
    const std::string phrase(group_->monitored_barrier_phrase(opts.timeout.count(), waitAllRanks));
    throw c10::DistBackendError(error.what_without_backtrace() + ("\n" + phrase));
  }
}

}  // namespace rsccl
