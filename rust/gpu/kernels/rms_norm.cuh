// The steps of `residual += x; x = rms_norm(residual) * weight`. It follows words.cuh.
//
// A warp sums the squares of a group of 32 vectors. Thread j then adds up groups j, j + 32 and so
// on, and the warp adds those. Every kernel keeps that order, so all give the same bits.

constexpr u32 kGroup = 32;

struct Norm {
  Float* residual;
  const Float* weight;
  u64 width;
  float epsilon;
  float inverse_width;

  __device__ u32 groups() const {
    constexpr u32 kElements = kGroup * Pack<uint4>::kWidth;
    return (width + kElements - 1) / kElements;
  }
};

__device__ float warp_sum(float value) {
#pragma unroll
  for (u32 distance = kGroup / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(~0u, value, distance);
  }
  return value;
}

__device__ uint4 add(uint4 residual, uint4 x) {
  Total<uint4> total(residual);
  total.add(Total<uint4>(x));
  return total.round(1);
}

__device__ float group_squares(uint4 vector) {
  const Total<uint4> wide(vector);
  float squares = 0;
#pragma unroll
  for (const float value : wide.values) {
    squares += value * value;
  }
  return warp_sum(squares);
}

__device__ float row_scale(const Norm& norm, const float* squares, u32 count) {
  float total = 0;
#pragma unroll 1
  for (u32 at = threadIdx.x % kGroup; at < count; at += kGroup) {
    total += squares[at];
  }
  return rsqrtf(warp_sum(total) * norm.inverse_width + norm.epsilon);
}

__device__ uint4 normalize(uint4 vector, float scale, uint4 weight) {
  Total<uint4> values(vector);
  const Total<uint4> weights(weight);
#pragma unroll
  for (u32 at = 0; at < values.kWidth; ++at) {
    values.values[at] = values.values[at] * scale * weights.values[at];
  }
  return values.round(1);
}
