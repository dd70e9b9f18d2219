// The norm as a step of its own, behind any all-reduce. It follows rms_norm.cuh.

struct Rows {
  Norm norm;
  Float* x;
};

// One block for each row, with one warp for each of the 32 sums of groups.
extern "C" __global__ void __launch_bounds__(kGroup* kGroup) add_rms_norm(const Rows rows) {
  __shared__ float squares[kGroup];
  const u64 width = rows.norm.width, vectors = static_cast<u64>(rows.norm.groups()) * kGroup;
  Float *x = rows.x + blockIdx.x * width, *residual = rows.norm.residual + blockIdx.x * width;
  float total = 0;
  for (u64 at = threadIdx.x; at < vectors; at += blockDim.x) {
    const uint4 sum = add(load<uint4>(residual, at, width), load<uint4>(x, at, width));
    store(residual, at, width, sum);
    total += group_squares(sum);
  }
  squares[threadIdx.x / kGroup] = total;
  __syncthreads();
  const float scale = row_scale(rows.norm, squares, kGroup);
  for (u64 at = threadIdx.x; at < vectors; at += blockDim.x) {
    const uint4 weight = load<uint4>(rows.norm.weight, at, width);
    store(x, at, width, normalize(load<uint4>(residual, at, width), scale, weight));
  }
}
