// Multiplies integers, wrapping, and then divides them. It follows arithmetic.cuh.

struct Scaling {
  const Stored* input;
  Stored* output;
  u64 count;
  u64 factor;
  const Stored* factor_on_device;
  u64 divisor;
};

extern "C" __global__ void scale(const Scaling job) {
  const u64 factor = job.factor_on_device ? static_cast<u64>(*job.factor_on_device) : job.factor;
  for (u64 index = thread_index(); index < job.count; index += thread_count()) {
    const Stored product = static_cast<u64>(job.input[index]) * factor;
    job.output[index] = job.divisor == 1 ? product : product / static_cast<Wide>(job.divisor);
  }
}
