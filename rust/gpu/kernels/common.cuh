// What every kernel may use. Ahead of this file stand DType, ReduceOp, kDType and kRanks.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

// The 16-bit floats, without CUDA's headers, which torch's wheels do not put in a fixed place.
struct Half {
  u16 bits;
  Half() = default;
  __device__ explicit Half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

struct BFloat {
  u16 bits;
  BFloat() = default;
  __device__ explicit BFloat(float value) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const u32 wide = __float_as_uint(value);
    bits = isnan(value) ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
#endif
  }
  __device__ operator float() const { return __uint_as_float(static_cast<u32>(bits) << 16); }
};

template <DType>
struct FloatOf {
  using Type = float;
};
template <>
struct FloatOf<DType::F16> {
  using Type = Half;
};
template <>
struct FloatOf<DType::BF16> {
  using Type = BFloat;
};

// The element type of the kernels that take float32, float16 and bfloat16.
using Float = FloatOf<kDType>::Type;

__device__ u64 thread_index() { return static_cast<u64>(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ u64 thread_count() { return static_cast<u64>(gridDim.x) * blockDim.x; }
