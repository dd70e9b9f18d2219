// Floats, a word at a time. Sums are in float32, and are rounded once.

// The elements that fit a `Word`.
template <typename Word>
union Pack {
  static constexpr u32 kWidth = sizeof(Word) / sizeof(Float);
  Word word;
  Float values[kWidth];
};

template <typename Word>
__device__ bool is_whole(const Float* tensor, u64 index, u64 count) {
  return reinterpret_cast<u64>(tensor) % sizeof(Word) == 0 &&
         (index + 1) * Pack<Word>::kWidth <= count;
}

// Word `index` of a tensor of any length and alignment, with zeros past its end.
template <typename Word>
__device__ Word load(const Float* tensor, u64 index, u64 count) {
  if (is_whole<Word>(tensor, index, count)) {
    return reinterpret_cast<const Word*>(tensor)[index];
  }
  Pack<Word> pack{};
#pragma unroll
  for (u32 lane = 0; lane < pack.kWidth; ++lane) {
    if (index * pack.kWidth + lane < count) {
      pack.values[lane] = tensor[index * pack.kWidth + lane];
    }
  }
  return pack.word;
}

template <typename Word>
__device__ void store(Float* tensor, u64 index, u64 count, Word word) {
  if (is_whole<Word>(tensor, index, count)) {
    reinterpret_cast<Word*>(tensor)[index] = word;
    return;
  }
  const Pack<Word> pack{word};
#pragma unroll
  for (u32 lane = 0; lane < pack.kWidth; ++lane) {
    if (index * pack.kWidth + lane < count) {
      tensor[index * pack.kWidth + lane] = pack.values[lane];
    }
  }
}

template <typename Word>
struct alignas(16) Total {
  static constexpr u32 kWidth = Pack<Word>::kWidth;
  float values[kWidth];

  __device__ explicit Total(Word first) {
    const Pack<Word> pack{first};
#pragma unroll
    for (u32 lane = 0; lane < kWidth; ++lane) {
      values[lane] = pack.values[lane];
    }
  }

  __device__ void add(const Total& other) {
#pragma unroll
    for (u32 lane = 0; lane < kWidth; ++lane) {
      values[lane] += other.values[lane];
    }
  }

  __device__ Word round(float divisor) const {
    Pack<Word> pack;
#pragma unroll
    for (u32 lane = 0; lane < kWidth; ++lane) {
      pack.values[lane] = Float(divisor == 1 ? values[lane] : values[lane] / divisor);
    }
    return pack.word;
  }
};
