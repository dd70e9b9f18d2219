// Torch 2.13 has a registry of NCCL communicators, but only its Python functions reach it, and a
// group that fails must leave it without waiting for the GIL.
#include "torch_compat.h"

#ifdef RSCCL_HAS_HIDDEN_COMM_REGISTRY

#include <mutex>
#include <unordered_map>

#include "hidden_symbols.h"

namespace rsccl {
namespace {

// The layout of NCCLDevCommManager in that release, whose header needs CUDA's and NCCL's.
struct CommRegistry {
  // What torch made from a communicator. Forgetting it leaks a few bytes of the host's memory.
  struct Derived {
    alignas(void*) std::byte map[sizeof(std::unordered_map<std::string, void*>)];
  };

  static CommRegistry* of(c10::Device device) {
    static constexpr std::string_view get[] = {
        "_ZN4c10d16symmetric_memory18NCCLDevCommManager3getEN3c106DeviceE"};
    // Only the builds that have this function have the last field.
    static const auto found = findHiddenFunctions(
        "libtorch_cuda.so",
        "_ZN4c10d16symmetric_memory18NCCLDevCommManager16register_devcommERKNSt7__cxx1112basic_"
        "stringIcSt11char_traitsIcESaIcEEE11ncclDevCommS9_",
        get);
    return found.empty() ? nullptr
                         : reinterpret_cast<CommRegistry* (*)(c10::Device)>(found[0])(device);
  }

  const c10::Device device;
  std::mutex mutex;
  std::unordered_map<std::string, void*> comms;
  std::unordered_map<std::string, Derived> derived;
};

}  // namespace

void registerComm(const std::string& group, void* comm, c10::Device device) {
  if (auto* registry = CommRegistry::of(device)) {
    std::lock_guard lock(registry->mutex);
    registry->comms[group] = comm;
  }
}

void unregisterComm(const std::string& group, void* comm, c10::Device device) {
  if (auto* registry = CommRegistry::of(device)) {
    std::lock_guard lock(registry->mutex);
    // A later group may have taken the name.
    if (const auto entry = registry->comms.find(group);
        entry != registry->comms.end() && entry->second == comm) {
      registry->comms.erase(entry);
      registry->derived.erase(group);
    }
  }
}

}  // namespace rsccl

#endif
