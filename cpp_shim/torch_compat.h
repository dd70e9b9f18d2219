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

namespace rsccl {

// What c10::cuda::getStreamFromExternal does, without the CUDA headers: the handle is the id.
inline c10::Stream externalStream(c10::Device device, size_t handle) {
  return c10::Stream(c10::Stream::UNSAFE, device, static_cast<c10::StreamId>(handle));
}

}  // namespace rsccl
