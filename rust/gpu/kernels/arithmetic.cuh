// Every reduction on kDType, in rank order, with narrow floats accumulated in float32.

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

template <int kMantissaBits, int kBias, u32 kLargest, u32 kOverflow, u32 kNan>
struct Quarter {
  u8 code;
  Quarter() = default;
  __device__ static Float8 format() { return {kMantissaBits, kBias, kLargest, kOverflow, kNan}; }
  __device__ explicit Quarter(float value) : code(format().encode(value)) {}
  __device__ operator float() const { return format().decode(code); }
};

// How a dtype is stored, and what it is accumulated in. Integers get room for any sum.
template <DType>
struct Traits {
  using Stored = Float;
  using Wide = float;
};
#define DTYPE(name, wide, ...)  \
  template <>                   \
  struct Traits<DType::name> {  \
    using Stored = __VA_ARGS__; \
    using Wide = wide;          \
  }
DTYPE(Bool, long long, bool);
DTYPE(U8, long long, u8);
DTYPE(I8, long long, signed char);
DTYPE(U16, long long, u16);
DTYPE(I16, long long, short);
DTYPE(U32, long long, u32);
DTYPE(I32, long long, int);
DTYPE(U64, __int128, u64);
DTYPE(I64, __int128, long long);
DTYPE(F64, double, double);
DTYPE(F8E4M3, float, Quarter<3, 7, 0x7e, 0x7f, 0x7f>);
DTYPE(F8E5M2, float, Quarter<2, 15, 0x7b, 0x7c, 0x7f>);
DTYPE(F8E4M3Fnuz, float, Quarter<3, 8, 0x7f, 0x80, 0x80>);
DTYPE(F8E5M2Fnuz, float, Quarter<2, 16, 0x7f, 0x80, 0x80>);

using Stored = Traits<kDType>::Stored;
using Wide = Traits<kDType>::Wide;

template <typename T>
__device__ T combine(ReduceOp reduce, T a, T b) {
  constexpr bool kIsInteger = static_cast<T>(0.5) == 0;
  if (reduce == ReduceOp::Min) {
    return b != b || b < a ? b : a;
  }
  if (reduce == ReduceOp::Max) {
    return b != b || b > a ? b : a;
  }
  if constexpr (kIsInteger) {
    switch (reduce) {
      case ReduceOp::Product:
        return static_cast<u64>(a) * static_cast<u64>(b);
      case ReduceOp::BitAnd:
        return a & b;
      case ReduceOp::BitOr:
        return a | b;
      case ReduceOp::BitXor:
        return a ^ b;
      default:
        return a + b;
    }
  } else {
    return reduce == ReduceOp::Product ? a * b : a + b;
  }
}

// A rank's scale for PREMUL_SUM.
struct Factor {
  double on_host;
  const Stored* on_device;

  __device__ double get() const { return on_device ? static_cast<Wide>(*on_device) : on_host; }
};

template <u32 kWidth>
struct alignas(kWidth * sizeof(Stored)) Pack {
  Stored values[kWidth];
};

// Reduces the `kWidth` elements at `index`. `input(rank)` and `factor(rank)` say where they are.
template <u32 kWidth, typename Input, typename Scale>
__device__ void reduce_pack(ReduceOp reduce, u32 ranks, Input input, Scale factor, Stored* output,
                            u64 index) {
  Wide totals[kWidth];
  for (u32 rank = 0; rank < ranks; ++rank) {
    const auto pack = *reinterpret_cast<const Pack<kWidth>*>(input(rank) + index);
#pragma unroll
    for (u32 lane = 0; lane < kWidth; ++lane) {
      Wide value = static_cast<Wide>(pack.values[lane]);
      if (reduce == ReduceOp::PreMulSum) {
        value *= static_cast<Wide>(factor(rank));
      }
      totals[lane] = rank == 0 ? value : combine(reduce, totals[lane], value);
    }
  }
  Pack<kWidth> result;
#pragma unroll
  for (u32 lane = 0; lane < kWidth; ++lane) {
    const Wide total = totals[lane];
    result.values[lane] =
        Stored(reduce == ReduceOp::Avg ? total / static_cast<Wide>(ranks) : total);
  }
  *reinterpret_cast<Pack<kWidth>*>(output + index) = result;
}

// Reduces `count` elements with the whole grid. Every input starts on a multiple of 16 bytes.
template <typename Input, typename Scale>
__device__ void reduce_all(ReduceOp reduce, u32 ranks, Input input, Scale factor, Stored* output,
                           u64 count) {
  constexpr u32 kWidth = sizeof(Stored) == 1 ? 4 : 16 / sizeof(Stored);
  const u64 packed = reinterpret_cast<u64>(output) % 16 == 0 ? count - count % kWidth : 0;
  for (u64 index = thread_index() * kWidth; index < packed; index += thread_count() * kWidth) {
    reduce_pack<kWidth>(reduce, ranks, input, factor, output, index);
  }
  for (u64 index = packed + thread_index(); index < count; index += thread_count()) {
    reduce_pack<1>(reduce, ranks, input, factor, output, index);
  }
}
