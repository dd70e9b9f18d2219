// The engine's work as torch's, with the tensors that it needs.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/Event.h>
#include <c10/util/CallOnce.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "batch.h"
#include "torch_compat.h"

namespace rsccl {

c10::Stream currentStream(c10::Device device);

class Work final : public c10d::Work {
 public:
  // Takes `handle` over. Without one the work is done, or is all on the current stream.
  Work(ffi::Work* handle, c10d::OpType type, c10::Device device, StashedTensors stashed);
  ~Work() override;

  // Arranges what must follow the engine's part, whether or not anyone waits. On the CPU, the
  // profiler's `range` ends with the work.
  void start(std::unique_ptr<at::RecordFunction> range = nullptr);

  // Runs `callback` on one of the engine's threads once the work has finished. It takes no turn
  // among futures' callbacks.
  void whenFinished(std::function<void(Work&)> callback);

  std::optional<std::chrono::duration<float, std::milli>> duration() const;

  bool isCompleted() override;
  bool isSuccess() const override;
  std::exception_ptr exception() const override;
  int sourceRank() const override;
  std::vector<at::Tensor> result() override;
  bool wait(std::chrono::milliseconds timeout = kNoTimeout) override;
  void synchronize() override;
  void blockCurrentStream() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override;
  bool hasFutureResult() const RSCCL_NEWER_OVERRIDE { return true; }
  float getDuration() const override;
  uint64_t getSequencenumber() const override;
  std::chrono::milliseconds getTimeout() const RSCCL_NEWER_OVERRIDE;

 private:
  using Future = c10::intrusive_ptr<c10::ivalue::Future>;

  bool await(std::chrono::milliseconds timeout);
  bool waitProfiled(std::chrono::milliseconds timeout);
  ffi::Category poll() const;
  Future cpuFuture(const c10::TypePtr& type);
  void completeCpuFuture();
  const ffi::Latch* callbacksToWaitFor() const;
  void conclude();
  void orderBefore(c10::Stream stream);
  c10::Stream streamAfter();
  bool isTorchMemory() const;
  void recordUse(c10::Stream stream) const;

  std::optional<rust::Box<ffi::Work>> handle_;
  c10::Device device_;
  StashedTensors stashed_;
  std::unique_ptr<at::RecordFunction> range_;
  bool isProfiled_ = false;
  c10::once_flag copiedBack_;  // The standard one makes a system call.
  // The end of what torch itself runs on the GPU after the engine's part, and its stream.
  std::optional<std::pair<c10::Event, c10::Stream>> epilogue_;
  // The allocator knows of a stream that follows the work, so the memory may go at any time.
  std::atomic<bool> isFollowed_ = false;
  // Made on request, and completed in its turn among the group's callbacks.
  Future tensors_;
  // Opens when the callbacks of `tensors_` have run. Absent if it was complete from the start.
  std::optional<rust::Box<ffi::Latch>> callbacksRan_;
  std::atomic<bool> hasLateFuture_ = false;
  // Made on request, and completed by whoever first sees the work finished. Recorders follow every
  // call with it, so it holds up no wait and starts no timeout.
  Future status_;
  bool isStatusClaimed_ = false;
};

}  // namespace rsccl
