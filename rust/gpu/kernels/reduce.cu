// The reductions that NCCL lacks. The compiler is given DType and ReduceOp ahead of this file.

struct Reduction {
  const void* inputs;
  void* output;
  const float* factors;
  unsigned long long count;
  unsigned ranks;
  DType dtype;
  ReduceOp reduce;
};

// Wide enough for the sum of any 16-bit values. Wider types come here only for bitwise operations.
__device__ long long combine(ReduceOp reduce, long long a, long long b) {
  switch (reduce) {
    case ReduceOp::Product:
      return static_cast<unsigned long long>(a) * static_cast<unsigned long long>(b);
    case ReduceOp::Min:
      return min(a, b);
    case ReduceOp::Max:
      return max(a, b);
    case ReduceOp::BitAnd:
      return a & b;
    case ReduceOp::BitOr:
      return a | b;
    case ReduceOp::BitXor:
      return a ^ b;
    default:
      return a + b;
  }
}

template <typename T>
__device__ void reduce_integer(const Reduction& job, unsigned long long index) {
  const T* inputs = static_cast<const T*>(job.inputs) + index;
  long long total = inputs[0];
  for (unsigned rank = 1; rank < job.ranks; ++rank) {
    total = combine(job.reduce, total, inputs[rank * job.count]);
  }
  if (job.reduce == ReduceOp::Avg) {
    total /= static_cast<long long>(job.ranks);
  }
  static_cast<T*>(job.output)[index] = static_cast<T>(total);
}

// An 8-bit float format.
struct Float8 {
  int mantissa_bits;
  int bias;
  unsigned largest;   // the code of the largest finite value
  unsigned overflow;  // the code that larger magnitudes become: infinity or NaN
  unsigned nan;       // 0x80 in the formats that have no negative zero

  __device__ float decode(unsigned code) const {
    const unsigned magnitude = code & 0x7f;
    const int exponent = magnitude >> mantissa_bits;
    const unsigned implicit = 1u << mantissa_bits;
    const unsigned mantissa = (magnitude & (implicit - 1)) | (exponent > 0 ? implicit : 0);
    float value = ldexpf(mantissa, max(exponent, 1) - bias - mantissa_bits);
    if (magnitude > largest || code == nan) {
      const bool infinite = magnitude == overflow && overflow != nan;
      value = __int_as_float(infinite ? 0x7f800000 : 0x7fc00000);
    }
    return code & 0x80 ? -value : value;
  }

  __device__ unsigned encode(float value) const {
    if (isnan(value)) {
      return nan;
    }
    const float size = fminf(fabsf(value), 1e6f);
    const int exponent = max(ilogbf(size), 1 - bias);
    const unsigned steps = rintf(ldexpf(size, mantissa_bits - exponent));
    const unsigned magnitude = ((exponent + bias - 1) << mantissa_bits) + steps;
    const bool negative = signbit(value) && (magnitude > 0 || nan != 0x80);
    return (magnitude > largest ? overflow : magnitude) | (negative ? 0x80 : 0);
  }
};

__device__ float combine(ReduceOp reduce, float a, float b) {
  switch (reduce) {
    case ReduceOp::Product:
      return a * b;
    case ReduceOp::Min:
      return isnan(b) || b < a ? b : a;
    case ReduceOp::Max:
      return isnan(b) || b > a ? b : a;
    default:
      return a + b;
  }
}

__device__ void reduce_float8(const Reduction& job, unsigned long long index, Float8 format) {
  const unsigned char* inputs = static_cast<const unsigned char*>(job.inputs) + index;
  float total = 0;
  for (unsigned rank = 0; rank < job.ranks; ++rank) {
    float value = format.decode(inputs[rank * job.count]);
    if (job.reduce == ReduceOp::PreMulSum) {
      value *= job.factors[rank];
    }
    total = rank == 0 ? value : combine(job.reduce, total, value);
  }
  if (job.reduce == ReduceOp::Avg) {
    total /= job.ranks;
  }
  static_cast<unsigned char*>(job.output)[index] = format.encode(total);
}

__device__ void reduce_element(const Reduction& job, unsigned long long index) {
  switch (job.dtype) {
    case DType::Bool:
    case DType::U8:
      return reduce_integer<unsigned char>(job, index);
    case DType::I8:
      return reduce_integer<signed char>(job, index);
    case DType::U16:
      return reduce_integer<unsigned short>(job, index);
    case DType::I16:
      return reduce_integer<short>(job, index);
    case DType::U32:
    case DType::I32:
      return reduce_integer<int>(job, index);
    case DType::U64:
    case DType::I64:
      return reduce_integer<long long>(job, index);
    case DType::F8E4M3:
      return reduce_float8(job, index, {3, 7, 0x7e, 0x7f, 0x7f});
    case DType::F8E5M2:
      return reduce_float8(job, index, {2, 15, 0x7b, 0x7c, 0x7f});
    case DType::F8E4M3Fnuz:
      return reduce_float8(job, index, {3, 8, 0x7f, 0x80, 0x80});
    case DType::F8E5M2Fnuz:
      return reduce_float8(job, index, {2, 16, 0x7f, 0x80, 0x80});
    default:
      __trap();
  }
}

extern "C" __global__ void reduce(const Reduction job) {
  const unsigned long long threads = gridDim.x * blockDim.x;
  for (unsigned long long index = blockIdx.x * blockDim.x + threadIdx.x; index < job.count;
       index += threads) {
    reduce_element(job, index);
  }
}
