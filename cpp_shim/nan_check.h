// TORCH_NCCL_NAN_CHECK.
#pragma once

#include <ATen/ATen.h>

namespace rsccl {

// Fails a device-side assertion, as torch's nccl does, before a NaN can reach other ranks. So the
// rank that made the NaN is the one that fails, and nothing waits for the GPU.
inline void assertNoNan(at::TensorList inputs) {
  for (const auto& input : inputs) {
    // Packed 4-bit floats have no NaN, and no kernels.
    const bool mayHoldNan = (input.is_floating_point() || input.is_complex()) &&
                            input.scalar_type() != at::kFloat4_e2m1fn_x2;
    if (input.is_cuda() && mayHoldNan) {
      at::_assert_async(input.isnan().any().logical_not(),
                        "rsccl: TORCH_NCCL_NAN_CHECK found a NaN in this rank's input");
    }
  }
}

}  // namespace rsccl
