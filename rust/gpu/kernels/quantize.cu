// Converts to and from the block format of rsccl_core::quantized, which explains these structs.
// The arithmetic is that of the CPU's codec, operation for operation, so the bits are too.

enum class Task : u8 { Encode, Recode, Decode };

struct Format {
  float top;
  float below_top;
  u8 nan;
  u8 bits;
  bool is_float;
};

struct Conversion {
  Float* elements;
  u64 count;
  const u8* sources;
  u64 stride;
  u8* target;
  u32 runs;
  float divisor;
  Format format;
  Task task;
  DType dtype;
  bool keeps_loss;
};

// A warp converts a block. Each lane holds the elements lane, lane + 32, lane + 64 and lane + 96.
constexpr u32 kBlock = 128;
constexpr u32 kWarp = 32;
constexpr u32 kHeld = kBlock / kWarp;
constexpr u32 kWholeWarp = 0xffffffff;

constexpr u32 kInfinity = 0x7f800000;
constexpr u32 kNan = 0x7fc00000;
// A little under the largest float, so that the scale times the top level cannot overflow.
constexpr u32 kMostMagnitude = 0x7f7ffff0;
// The smallest normal float, whose inverse is finite.
constexpr u32 kLeastScale = 0x00800000;
// From the exponent of a float8_e4m3fn to that of a float.
constexpr u32 kRebias = (127 - 7) << 23;

// The code of the nearest level, with ties to even.
__device__ u32 code_of(Format format, float level) {
  if (!format.is_float) {
    return static_cast<int>(rintf(level)) & ((1 << format.bits) - 1);
  }
  const float size = fabsf(level);
  const u32 bits = __float_as_uint(size);
  const u32 magnitude = size < 1.0f / 64 ? static_cast<u32>(rintf(size * 512))
                                         : (bits - kRebias + 0x7ffff + (bits >> 20 & 1)) >> 20;
  return magnitude | (__float_as_uint(level) >> 24 & 0x80);
}

__device__ float level_of(Format format, u32 code) {
  if (!format.is_float) {
    const int sign = 1 << (format.bits - 1);
    return static_cast<int>(code ^ sign) - sign;
  }
  const u32 magnitude = code & 0x7f;
  const float size =
      magnitude < 8 ? magnitude * (1.0f / 512) : __uint_as_float((magnitude << 20) + kRebias);
  return code & 0x80 ? -size : size;
}

__device__ float value_of(Format format, float scale, u32 code) {
  const float level = level_of(format, code);
  if (scale < 0 && code == format.nan) {
    return __uint_as_float(kNan);
  }
  const bool infinite = scale < 0 && fabsf(level) == format.top;
  return level * (infinite ? __uint_as_float(kInfinity) : fabsf(scale));
}

__device__ void add_block(Format format, const u8* block, u32 lane, float (&sums)[kHeld]) {
  const float scale = *reinterpret_cast<const float*>(block);
  const u8* bytes = block + sizeof(float) + lane;
#pragma unroll
  for (u32 i = 0; i < kHeld; ++i) {
    const u32 code = format.bits == 8 ? bytes[i * kWarp] : bytes[i % 2 * kWarp] >> i / 2 * 4 & 0xf;
    sums[i] += value_of(format, scale, code);
  }
}

// All lanes call this together. It leaves in `values` what rounding lost.
__device__ void encode_block(Format format, u8* block, u32 lane, float (&values)[kHeld]) {
  float most = 0;
  bool is_special = false;
#pragma unroll
  for (u32 i = 0; i < kHeld; ++i) {
    is_special |= !isfinite(values[i]);
    most = fmaxf(most, isfinite(values[i]) ? fabsf(values[i]) : 0);
  }
  is_special = __any_sync(kWholeWarp, is_special);
  for (u32 distance = kWarp / 2; distance > 0; distance /= 2) {
    most = fmaxf(most, __shfl_xor_sync(kWholeWarp, most, distance));
  }
  most = fminf(most, __uint_as_float(kMostMagnitude));
  const float top = is_special ? format.below_top : format.top;
  const float scale = fmaxf(most / top, __uint_as_float(kLeastScale));
  const float inverse = 1 / scale;
  if (lane == 0) {
    *reinterpret_cast<float*>(block) = is_special ? -scale : scale;
  }

  u32 codes[kHeld];
#pragma unroll
  for (u32 i = 0; i < kHeld; ++i) {
    const float value = values[i];
    if (isfinite(value)) {
      codes[i] = code_of(format, value * inverse);
      values[i] = value - level_of(format, codes[i]) * scale;
    } else {
      codes[i] = isnan(value) ? format.nan : code_of(format, copysignf(format.top, value));
      values[i] = 0;
    }
  }
  u8* bytes = block + sizeof(float) + lane;
#pragma unroll
  for (u32 i = 0; i < kHeld; ++i) {
    if (format.bits == 8) {
      bytes[i * kWarp] = codes[i];
    } else if (i < 2) {
      bytes[i * kWarp] = codes[i] | codes[i % 2 + 2] << 4;
    }
  }
}

__device__ void convert_block(const Conversion& job, u64 block, u32 lane) {
  const u64 offset = block * (sizeof(float) + kBlock * job.format.bits / 8);
  const u64 first = block * kBlock + lane;
  float values[kHeld] = {};
  for (u32 run = 0; run < job.runs; ++run) {
    add_block(job.format, job.sources + run * job.stride + offset, lane, values);
  }
#pragma unroll
  for (u32 i = 0; i < kHeld; ++i) {
    if (job.task != Task::Encode) {
      values[i] /= job.divisor;
    } else if (first + i * kWarp < job.count) {
      values[i] = job.elements[first + i * kWarp];
    }
  }
  if (job.task != Task::Decode) {
    encode_block(job.format, job.target + offset, lane, values);
    if (!job.keeps_loss) {
      return;
    }
  }
#pragma unroll
  for (u32 i = 0; i < kHeld; ++i) {
    if (first + i * kWarp < job.count) {
      Float& element = job.elements[first + i * kWarp];
      const bool adds = job.task == Task::Recode;
      element = Float(adds ? static_cast<float>(element) + values[i] * job.divisor : values[i]);
    }
  }
}

extern "C" __global__ void convert(const Conversion job) {
  for (u64 block = thread_index() / kWarp; block * kBlock < job.count;
       block += thread_count() / kWarp) {
    convert_block(job, block, threadIdx.x % kWarp);
  }
}
