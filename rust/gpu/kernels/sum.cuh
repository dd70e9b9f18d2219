// What the all-reduces over peer memory share. It follows lanes.cuh and words.cuh.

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

// Waits for the packet at each peer's `slot`, and sums them with `mine`. Says whether they came.
template <typename Slot>
__device__ bool sum_packets(const Job& job, u32 flag, u64 mine, u64& total, Slot slot) {
  Packet packets[kRanks];
  const bool have_come = await(job.watch, [&] {
    bool are_there = true;
#pragma unroll
    for (u32 peer = 0; peer < kRanks; ++peer) {
      packets[peer] = load_packet(slot(peer));
    }
#pragma unroll
    for (u32 peer = 0; peer < kRanks; ++peer) {
      are_there &= peer == job.rank || has_flag(packets[peer], flag);
    }
    return are_there;
  });
  total = sum<u64>(job, [&](u32 peer) { return peer == job.rank ? mine : unpack(packets[peer]); });
  return have_come;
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
