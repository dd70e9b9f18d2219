// Torch's time estimates: between a start and an end, one thread's calls are priced and not run.
#include "backend.h"
#include "errors.h"

namespace rsccl {

void Backend::startTimeEstimate() {
  std::thread::id nobody;
  TORCH_CHECK(estimating_.compare_exchange_strong(nobody, std::this_thread::get_id()),
              "rsccl: the group is making a time estimate already");
  estimatedMicroseconds_ = 0;
}

float Backend::endTimeEstimate() {
  TORCH_CHECK(estimating_ == std::this_thread::get_id(),
              "rsccl: this thread has not started a time estimate");
  const float sum = estimatedMicroseconds_;
  estimating_ = std::thread::id();
  return sum;
}

Backend::WorkPtr Backend::estimate(Batch& batch, const CallOptions& callOptions) {
  const auto device = batch.device.value_or(at::kCPU);
  ffi::Call call{.device = device.is_cuda() ? device.index() : -1};
  if (device.is_cuda()) {
    call.stream = reinterpret_cast<size_t>(currentStream(device).native_handle());
  }
  const float time = engine([&] {
    return group_->estimate({batch.descriptors.data(), batch.descriptors.size()},
                            {batch.spans.data(), batch.spans.size()}, call);
  });
  auto& sum = estimatedMicroseconds_;
  sum = sum < 0 || time < 0 ? -1 : sum + time;
  // The staging copies hold nothing that the caller's tensors should get.
  batch.stashed.staged.clear();
  return c10::make_intrusive<Work>(nullptr, callOptions.type, device, std::move(batch.stashed));
}

}  // namespace rsccl
