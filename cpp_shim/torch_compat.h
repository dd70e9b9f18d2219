// All that differs between the versions of torch, and all that is assumed about its insides.
#pragma once

#include <c10/core/Stream.h>
#include <torch/version.h>

// Marks a method that only newer versions declare. Wherever they do, it overrides by its signature.
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 16
#define RSCCL_NEWER_OVERRIDE override
#else
#define RSCCL_NEWER_OVERRIDE
#endif

#if __has_include(<torch/csrc/distributed/c10d/NCCLCommRegistrationHook.hpp>)
#include <torch/csrc/distributed/c10d/NCCLCommRegistrationHook.hpp>
#define RSCCL_HAS_COMM_REGISTRY
#elif TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR == 13
// Before 2.13, symmetric memory asks no registry: it casts the backend to torch's own class.
#define RSCCL_HAS_HIDDEN_COMM_REGISTRY
#endif

// From 2.15 on, torch attaches its flight recorder to a plugin's groups. 2.14 has the hook's
// header, but attaches nothing.
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 15
#define RSCCL_TORCH_RECORDS_PLUGINS
#endif

// From 2.16 on, the calls that make a time estimate are part of every backend.
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 16
#define RSCCL_TORCH_ESTIMATES_PLUGINS
#endif

namespace rsccl {

// Older versions declare the rank and size of a backend and of a group constant. Both objects are
// on the heap, and torch reads the fields anew in each call.
inline void overwrite(const int& field, size_t value) {
  const_cast<volatile int&>(field) = static_cast<int>(value);
}

// Where torch's symmetric memory looks for the NCCL communicator of a group.
#ifdef RSCCL_HAS_COMM_REGISTRY
constexpr bool kHasCommRegistry = true;
constexpr auto registerComm = c10d::publishNCCLComm, unregisterComm = c10d::retireNCCLComm;
#elif defined(RSCCL_HAS_HIDDEN_COMM_REGISTRY)
constexpr bool kHasCommRegistry = true;
void registerComm(const std::string& group, void* comm, c10::Device device);
void unregisterComm(const std::string& group, void* comm, c10::Device device);
#else
constexpr bool kHasCommRegistry = false;
inline void registerComm(const std::string&, void*, c10::Device) {}
inline void unregisterComm(const std::string&, void*, c10::Device) {}
#endif

// Has symmetric memory trade its handles by a collective and not in the store, from 2.13 on.
template <typename Backend>
void setRendezvousInGroup(Backend& backend, bool inGroup) {
  if constexpr (requires { backend.setUsePgForSymmMemRendezvous(inGroup); }) {
    backend.setUsePgForSymmMemRendezvous(inGroup);
  }
}

// What c10::cuda::getStreamFromExternal does, without the CUDA headers: the handle is the id.
inline c10::Stream externalStream(c10::Device device, size_t handle) {
  return c10::Stream(c10::Stream::UNSAFE, device, static_cast<c10::StreamId>(handle));
}

}  // namespace rsccl
