// The one path from torch's calls to the engine, with what rides on it: coalescing and
// completion hooks.
#include <c10/util/ScopeExit.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "backend.h"
#include "callers.h"
#include "errors.h"
#include "nan_check.h"

namespace rsccl {

Backend::WorkPtr Backend::run(c10::ArrayRef<Operation> operations, const CallOptions& callOptions) {
  if (coalescingThreads_.load(std::memory_order_relaxed) > 0) {
    // Torch does not end the block if this throws, so the batch stays out until all went well.
    if (auto batch = takeCoalesced()) {
      add(*batch, operations);
      keepCoalesced(std::move(*batch));
      return nullptr;
    }
  }
  return runNow(operations, callOptions);
}

Backend::WorkPtr Backend::runNow(c10::ArrayRef<Operation> operations,
                                 const CallOptions& callOptions) {
  Batch batch;
  add(batch, operations);
  return submit(batch, callOptions);
}

void Backend::add(Batch& batch, c10::ArrayRef<Operation> operations) const {
  for (const auto& operation : operations) {
    batch.add(operation);
    if (checksNan_.load(std::memory_order_relaxed)) [[unlikely]] {
      assertNoNan(operation.input.tensors);
    }
    if (flightLog_) [[unlikely]] {
      batch.logged.emplace_back(operation);
    }
  }
}

Backend::WorkPtr Backend::submit(Batch& batch, const CallOptions& callOptions) {
  if (batch.descriptors.empty()) {
    return c10::make_intrusive<Work>(nullptr, callOptions.type, at::kCPU, StashedTensors());
  }
  if (const auto estimating = estimating_.load(std::memory_order_relaxed);
      estimating != std::thread::id() && estimating == std::this_thread::get_id()) [[unlikely]] {
    return estimate(batch, callOptions);
  }
  if (!batch.logged.empty()) [[unlikely]] {
    return submitLogged(batch, callOptions);
  }
  if (auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE)) {
    return submitProfiled(batch, callOptions, std::move(*callbacks));
  }
  return launch(batch, callOptions, nullptr);
}

Backend::WorkPtr Backend::launch(Batch& batch, const CallOptions& callOptions,
                                 std::unique_ptr<at::RecordFunction> range) {
  const auto device = batch.device.value_or(at::kCPU);
  // Torch's registry of work in flight cannot hold a null.
  ffi::Call call{
      .device = -1,
      .is_async = callOptions.isAsync,
      .wants_work = !callOptions.isAsync &&
                    (callOptions.wantsWork || c10d::allow_inflight_collective_as_graph_input()),
      .timeout_ms = callOptions.timeout.count()};
  if (device.is_cuda()) {
    call.device = device.index();
  } else if (batch.descriptors[0].kind == ffi::Kind::Barrier) {
    call.device = group_->gpu();
  }
  if (call.device >= 0) {
    const auto stream = currentStream({at::kCUDA, static_cast<c10::DeviceIndex>(call.device)});
    call.stream = reinterpret_cast<size_t>(stream.native_handle());
  }
  ffi::Work* handle = engine([&] {
    return group_->submit({batch.descriptors.data(), batch.descriptors.size()},
                          {batch.spans.data(), batch.spans.size()}, call, batch);
  });
  const auto kind = batch.descriptors[0].kind;
  if (device.is_cuda() && kind != ffi::Kind::Send && kind != ffi::Kind::Recv) {
    publishComm(device.index());
  }
  if (handle == nullptr && !(device.is_cpu() && callerWantsWork())) {
    batch.stashed.copyBack();
    return nullptr;
  }
  auto work = c10::make_intrusive<Work>(handle, callOptions.type, device, std::move(batch.stashed));
  work->start(std::move(range));
  if (!callOptions.isAsync) {
    work->synchronize();
  }
  if (onCompletionHook_) {
    callHookAfter(*work);
  }
  return work;
}

std::optional<Batch> Backend::takeCoalesced() {
  std::lock_guard lock(mutex_);
  auto entry = coalesced_.extract(std::this_thread::get_id());
  coalescingThreads_ = coalesced_.size();
  return entry ? std::optional(std::move(entry.mapped())) : std::nullopt;
}

void Backend::keepCoalesced(Batch batch) {
  std::lock_guard lock(mutex_);
  coalesced_.emplace(std::this_thread::get_id(), std::move(batch));
  coalescingThreads_ = coalesced_.size();
}

void Backend::startCoalescing() {
  TORCH_CHECK(!takeCoalesced(),
              "rsccl: the last coalescing block was never ended, and its operations did not run");
  keepCoalesced({});
}

Backend::WorkPtr Backend::endCoalescing() {
  auto batch = takeCoalesced();
  TORCH_CHECK(batch, "rsccl: no coalescing block is open, or an error has ended it");
  return submit(*batch, {c10d::OpType::COALESCED, true});
}

void Backend::registerOnCompletionHook(
    std::function<void(std::shared_ptr<c10d::WorkInfo>)>&& hook) {
  TORCH_CHECK(!onCompletionHook_, "rsccl: the group has a completion hook already");
  enableCollectivesTiming();
  onCompletionHook_ = std::move(hook);
}

void Backend::callHookAfter(Work& work) {
  {
    std::lock_guard lock(mutex_);
    ++hooksOwed_;
  }
  using Clock = std::chrono::steady_clock;
  work.whenFinished(
      [self = c10::intrusive_ptr<Backend>::reclaim_copy(this), started = Clock::now()](Work& work) {
        const auto settle = c10::make_scope_exit([&] {
          std::lock_guard lock(self->mutex_);
          --self->hooksOwed_;
          self->hookRan_.notify_all();
        });
        // Failed and captured work has no duration to report.
        if (const auto duration = work.duration()) {
          self->onCompletionHook_(std::make_shared<c10d::WorkInfo>(
              work.retrieveOpType(), work.getSequencenumber(), started, Clock::now(), *duration));
        }
      });
}

void Backend::waitForPendingWorks() {
  std::unique_lock lock(mutex_);
  hookRan_.wait(lock, [&] { return hooksOwed_ == 0; });
}

}  // namespace rsccl
