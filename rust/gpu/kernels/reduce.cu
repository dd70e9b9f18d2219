// Reduces the pieces that NCCL has brought together. It follows arithmetic.cuh.

struct Reduction {
  const Stored* inputs;
  u64 stride;
  Stored* output;
  const double* factors;
  u64 count;
  u32 ranks;
  ReduceOp reduce;
};

extern "C" __global__ void reduce(const Reduction job) {
  reduce_all(
      job.reduce, job.ranks, [&](u32 rank) { return job.inputs + rank * job.stride; },
      [&](u32 rank) { return job.factors[rank]; }, job.output, job.count);
}

struct FactorStore {
  Factor factor;
  double* to;
};

extern "C" __global__ void store_factor(const FactorStore job) { *job.to = job.factor.get(); }
