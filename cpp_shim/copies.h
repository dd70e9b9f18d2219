// Copies between a tensor that the engine cannot use and its contiguous staging copy.
#pragma once

#include <ATen/core/Tensor.h>

namespace rsccl {

// Copies below autograd, as the engine writes: no version is bumped, and inference tensors serve.
void copyValues(const at::Tensor& to, const at::Tensor& from);

// CUDA loads a kernel at its first launch, and may wait for the whole device to do so. Behind a
// call that waits for a peer, that would hold the thread. This has it load the kernels that will
// fill `output` from `staging`, before the call is launched.
void loadCopyKernels(const at::Tensor& output, const at::Tensor& staging);

}  // namespace rsccl
