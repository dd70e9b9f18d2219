// What the all-reduces over peer memory share. It follows lanes.cuh. Sums are in float32, and are
// rounded once.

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

// Sums what `word(rank)` gives. All the loads are issued before the first is used.
template <typename Word, typename Get>
__device__ Word sum(const Job& job, Get word) {
  Word words[kRanks];
#pragma unroll
  for (u32 rank = 0; rank < kRanks; ++rank) {
    words[rank] = word(rank);
  }
  Total<Word> total(words[0]);
#pragma unroll
  for (u32 rank = 1; rank < kRanks; ++rank) {
    total.add(Total<Word>(words[rank]));
  }
  return total.round(job.divisor);
}

template <typename Word>
__device__ u64 word_count(const Job& job) {
  return (job.count + Pack<Word>::kWidth - 1) / Pack<Word>::kWidth;
}

// This block's tiles, by their first word.
#define FOR_EACH_TILE(first, words, tile)                                  \
  for (u64 first = static_cast<u64>(blockIdx.x) * (tile); first < (words); \
       first += static_cast<u64>(gridDim.x) * (tile))

#define KERNEL(name) \
  extern "C" __global__ void __launch_bounds__(kThreads, 2) name(const __grid_constant__ Job job)

// One block that waits for all ranks, so that the many of the next kernel need not.
KERNEL(await_peers) { Block(job).start_barrier(); }
