#include "copies.h"

#include <ATen/ATen.h>

#include <array>
#include <atomic>
#include <bit>

namespace rsccl {
namespace {

// One for each size of element. Moving bits takes few kernels, and serves the dtypes that have
// none.
constexpr std::array kCopiedAs{at::kByte, at::kShort, at::kInt, at::kLong, at::kComplexDouble};

bool isLazy(const at::Tensor& tensor) { return tensor.is_conj() || tensor.is_neg(); }

}  // namespace

void copyValues(const at::Tensor& to, const at::Tensor& from) {
  at::AutoDispatchBelowADInplaceOrView guard;
  if (isLazy(to) || isLazy(from)) {
    to.copy_(from);
  } else {
    const auto bits = kCopiedAs.at(std::countr_zero(to.itemsize()));
    to.view(bits).copy_(from.view(bits));
  }
}

void loadCopyKernels(const at::Tensor& output, const at::Tensor& staging) {
  if (isLazy(output)) {
    copyValues(staging, output);  // Conjugating and negating are their own inverses.
  }
  // A bit for each device. All sizes load at once, since this call may hold up the next one's.
  static std::atomic<uint64_t> loaded;
  const uint64_t bit = uint64_t{1} << (output.device().index() % 64);
  if ((loaded.load(std::memory_order_relaxed) & bit) != 0) {
    return;
  }
  for (const auto dtype : kCopiedAs) {
    const auto options = at::TensorOptions(dtype).device(output.device());
    // No plain or pitched memcpy can serve these strides.
    copyValues(at::empty_strided({2, 2, 2}, {18, 6, 2}, options), at::empty({2, 2, 2}, options));
  }
  loaded |= bit;
}

}  // namespace rsccl
