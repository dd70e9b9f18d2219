// An exact code for floats. Neighbours in a tensor have like exponents, so those get a short code
// for their distance from the mean. Signs and mantissas are noise, and stay as they are.
//
// A thread holds a group of 64 bytes, and codes it as a record of whole bytes. A record's length is
// kept apart: none means zeros, and 64 means the group as it is. Any other has, from its lowest
// bit:
//
//   8 bits    the base exponent
//   5 bits    how many low bits are zero in all mantissas, and left out (not for bfloat16)
//
// and then for each element one of these, where c numbers the distances 0, 1, -1, 2, -2 and so on:
//
//   c / 2 zeros, a one, c % 2, the sign, the mantissa        for c up to 11
//   6 zeros, a one, the sign                                 for a zero
//   7 zeros, 8 bits of exponent, the sign, the mantissa      for any other

enum class Format : u8 { Plain, BF16, F16, F32 };

constexpr u32 kGroupBytes = 64;
constexpr u32 kGroupWords = kGroupBytes / 4;
// How far past its start a record can make the decoder read, whatever it holds.
constexpr u32 kMostRecordBytes = 128;

using Group = u32[kGroupWords];

// Keeps the compiler from holding on to all that one pass has worked out, which would spill.
__device__ void forget_derived(Group& group) {
#pragma unroll
  for (u32 word = 0; word < kGroupWords; ++word) {
    asm volatile("" : "+r"(group[word]));
  }
}

// Adds bits to zeroed words, of which other threads may share the first and the last.
template <typename Words>
struct BitWriter {
  Words& words;
  u32 index;
  u32 filled;
  u64 pending;

  __device__ BitWriter(Words& words, u32 byte)
      : words(words), index(byte / 4), filled(byte % 4 * 8), pending(0) {}

  __device__ void put(u32 bits, u32 count) {
    pending |= static_cast<u64>(bits) << filled;
    filled += count;
    if (filled >= 32) {
      atomicOr(&words[index++], static_cast<u32>(pending));
      pending >>= 32;
      filled -= 32;
    }
  }

  __device__ void finish() { atomicOr(&words[index], static_cast<u32>(pending)); }
};

struct BitCounter {
  u32 total = 0;
  __device__ void put(u32, u32 count) { total += count; }
};

// The 32 bits that start at bit `position`.
template <typename Words>
__device__ u32 peek(const Words& words, u32 position) {
  return __funnelshift_r(words[position / 32], words[position / 32 + 1], position);
}

// The code for elements of `kBits`.
template <u32 kBits>
struct Code {
  static constexpr u32 kCount = 8 * kGroupBytes / kBits;
  static constexpr u32 kMagnitude = (1u << (kBits - 1)) - 1;
  static constexpr u32 kZero = 6;
  static constexpr u32 kEscape = 7;

  u32 mantissa_bits;
  u32 base = 0;
  u32 dropped = 0;

  __device__ explicit Code(Format format)
      : mantissa_bits(kBits == 32             ? 23
                      : format == Format::F16 ? 10
                                              : 7) {}

  __device__ static u32 element(const Group& group, u32 i) {
    return kBits == 32 ? group[i % kGroupWords] : group[i / 2] >> i % 2 * 16 & 0xffff;
  }

  __device__ bool drops_bits() const { return mantissa_bits > 7; }

  // Suits the code to `group`, and gives the length of its record.
  __device__ u32 fit(const Group& group) {
    u32 exponents = 0, count = 0, any = 0;
#pragma unroll
    for (u32 i = 0; i < kCount; ++i) {
      const u32 magnitude = element(group, i) & kMagnitude;
      exponents += magnitude >> mantissa_bits;
      count += magnitude != 0;
      any |= element(group, i);
    }
    // The commonest exponent lies a little above the mean.
    base = count == 0 ? 0 : (4 * exponents + count) / (4 * count);
    dropped = drops_bits() ? __ffs(any | 1u << mantissa_bits) - 1 : 0;
    BitCounter counter;
    write(group, counter);
    return any == 0 ? 0 : min((counter.total + 7) / 8, kGroupBytes);
  }

  template <typename Writer>
  __device__ void write(const Group& group, Writer& writer) const {
    writer.put(base | dropped << 8, drops_bits() ? 13 : 8);
#pragma unroll
    for (u32 i = 0; i < kCount; ++i) {
      const u32 value = element(group, i), magnitude = value & kMagnitude;
      const u32 exponent = magnitude >> mantissa_bits;
      const u32 c = exponent > base ? 2 * (exponent - base) - 1 : 2 * (base - exponent);
      const bool is_near = c < 2 * kZero, is_zero = magnitude == 0;
      const u32 head = is_zero   ? 1u << kZero
                       : is_near ? (1 + c % 2 * 2) << c / 2
                                 : exponent << kEscape;
      const u32 head_bits = is_zero ? kZero + 1 : is_near ? c / 2 + 2 : kEscape + 8;
      const u32 mantissa = value & ((1u << mantissa_bits) - 1);
      const u32 tail = mantissa >> dropped << 1 | value >> (kBits - 1);
      const u32 tail_bits = is_zero ? 1 : 1 + mantissa_bits - dropped;
      if (kBits == 16) {
        writer.put(head | tail << head_bits, head_bits + tail_bits);
      } else {
        writer.put(head, head_bits);
        writer.put(tail, tail_bits);
      }
    }
  }

  // Gives the bit at which the record ends.
  template <typename Words>
  __device__ u32 read(const Words& words, u32 position, Group& group) {
    const u32 start = peek(words, position);
    base = start & 0xff;
    dropped = drops_bits() ? min(start >> 8 & 31, mantissa_bits) : 0;
    position += drops_bits() ? 13 : 8;
#pragma unroll
    for (u32 i = 0; i < kCount; ++i) {
      const u32 window = peek(words, position);
      const u32 zeros = __ffs(window | 1u << kEscape) - 1;
      const bool is_near = zeros < kZero, is_zero = zeros == kZero;
      const u32 near = window >> (zeros + 1) & 1 ? base + zeros + 1 : base - zeros;
      const u32 exponent = is_near ? near : is_zero ? 0 : window >> kEscape & 0xff;
      const u32 head_bits = is_zero ? kZero + 1 : is_near ? zeros + 2 : kEscape + 8;
      const u32 tail_bits = is_zero ? 1 : 1 + mantissa_bits - dropped;
      const u32 rest = kBits == 16 ? window >> head_bits : peek(words, position + head_bits);
      const u32 tail = rest & ((1u << tail_bits) - 1);
      const u32 magnitude = (exponent << mantissa_bits | tail >> 1 << dropped) & kMagnitude;
      const u32 value = magnitude | (tail & 1) << (kBits - 1);
      group[i * kBits / 32] |= value << i * kBits % 32;
      position += head_bits + tail_bits;
    }
    return position;
  }
};
