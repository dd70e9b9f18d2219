// The segments of a pool of torch's CUDA allocator.
#pragma once

#include <c10/core/Allocator.h>

#include <optional>
#include <vector>

namespace rsccl {

// Their addresses, oldest first. The order is the same on all ranks that allocate alike, as that of
// the addresses is not. Nothing, if this build of torch does not tell.
std::optional<std::vector<size_t>> segmentsByAge(c10::MempoolId_t pool);

}  // namespace rsccl
