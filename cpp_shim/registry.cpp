// Lends the group's NCCL communicator to torch's symmetric memory, where torch has a registry.
#include "backend.h"
#include "errors.h"

namespace rsccl {

void Backend::publishComm(c10::DeviceIndex index) {
  const uint64_t bit = uint64_t{1} << (index % 64);
  if (!kHasCommRegistry || (published_.load(std::memory_order_relaxed) & bit) != 0 ||
      (published_.fetch_or(bit) & bit) != 0) {
    return;
  }
  void* comm = nullptr;
  try {
    comm = reinterpret_cast<void*>(engine([&] { return group_->connect_gpu(index); }));
  } catch (const c10::DistBackendError&) {
    // NCCL does not serve this group, or the group has failed, which its next call reports.
    return;
  }
  // A split child connects before torch names it.
  const auto name = getGroupUid().empty() ? options_->group_name : getGroupUid();
  const c10::Device device(at::kCUDA, index);
  registerComm(name, comm, device);
  group_->before_gpu_release(
      std::make_unique<ffi::Callback>([=] { unregisterComm(name, comm, device); }));
}

}  // namespace rsccl
