// All-reduce over peer memory. It follows lanes.cuh. Sums are in float32 and rounded once, and in
// rank order except round the ring.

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

// Four bytes travel with their epoch in one 64-bit store, so that seeing the one proves the other.
// Every thread always sends, so a slot never holds an epoch old enough to come round again.
KERNEL(broadcast_sum) {
  Lane& own = Meeting::lane(job, job.rank);
  u32 epoch = own.packet_epoch;
  bool is_alive = own.is_dead == 0;
  FOR_EACH_TILE(first, word_count<uint2>(job), kThreads) {
    const u64 index = first + threadIdx.x;
    const uint2 mine = load<uint2>(job.inputs[job.rank], index, job.count);
    if (!is_alive) {
      break;
    }
    const u64 flag = static_cast<u64>(++epoch) << 32;
#pragma unroll
    for (u32 peer = 0; peer < kRanks; ++peer) {
      if (peer != job.rank) {
        auto* slot = &Meeting::lane(job, peer).packets[epoch % 2][job.rank][threadIdx.x];
        asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(slot), "l"(flag | mine.x),
                     "l"(flag | mine.y));
      }
    }
    u64 low[kRanks], high[kRanks];
    is_alive = await(job, [&] {
      u64 stale = 0;
#pragma unroll
      for (u32 peer = 0; peer < kRanks; ++peer) {
        asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                     : "=l"(low[peer]), "=l"(high[peer])
                     : "l"(&own.packets[epoch % 2][peer][threadIdx.x]));
      }
#pragma unroll
      for (u32 peer = 0; peer < kRanks; ++peer) {
        stale |= peer == job.rank ? 0 : (low[peer] ^ flag) | (high[peer] ^ flag);
      }
      return stale >> 32 == 0;
    });
    if (is_alive) {
      store(job.outputs[job.rank], index, job.count, sum<uint2>(job, [&](u32 peer) {
              return peer == job.rank ? mine : make_uint2(low[peer], high[peer]);
            }));
    }
  }
  is_alive = __syncthreads_and(is_alive);
  if (threadIdx.x == 0) {
    own.packet_epoch = epoch;
    own.is_dead = !is_alive;
  }
}

KERNEL(gather_sum) {
  Meeting meeting(job);
  const u32 tile = job.depth * kThreads;
  FOR_EACH_TILE(first, word_count<uint4>(job), tile) {
    for (u32 at = threadIdx.x; at < tile; at += kThreads) {
      meeting.filling(job.rank)[at] = load<uint4>(job.inputs[job.rank], first + at, job.count);
    }
    if (!meeting.barrier()) {
      return;
    }
    for (u32 at = threadIdx.x; at < tile; at += kThreads) {
      store(job.outputs[job.rank], first + at, job.count,
            sum<uint4>(job, [&](u32 peer) { return meeting.filled(peer)[at]; }));
    }
  }
}

// The input is in peer memory, and may be the output too: it is written once all have read it.
KERNEL(gather_sum_direct) {
  constexpr u32 kDepth = 4;
  Meeting meeting(job);
  if (!meeting.greet()) {
    return;
  }
  FOR_EACH_TILE(first, word_count<uint4>(job), job.depth * kThreads) {
    uint4 results[kDepth];
#pragma unroll
    for (u32 step = 0; step < kDepth; ++step) {
      if (step < job.depth) {
        results[step] = sum<uint4>(job, [&](u32 peer) {
          return load<uint4>(job.inputs[peer], first + step * kThreads + threadIdx.x, job.count);
        });
      }
    }
    if (!meeting.barrier()) {
      return;
    }
#pragma unroll
    for (u32 step = 0; step < kDepth; ++step) {
      if (step < job.depth) {
        store(job.outputs[job.rank], first + step * kThreads + threadIdx.x, job.count,
              results[step]);
      }
    }
  }
}

KERNEL(two_shot) {
  Meeting meeting(job);
  const u32 slice = job.depth * kThreads, mine = job.rank * slice;
  FOR_EACH_TILE(first, word_count<uint4>(job), kRanks * slice) {
    for (u32 at = threadIdx.x; at < slice; at += kThreads) {
      uint4 words[kRanks];
#pragma unroll
      for (u32 owner = 0; owner < kRanks; ++owner) {
        words[owner] = load<uint4>(job.inputs[job.rank], first + owner * slice + at, job.count);
      }
#pragma unroll
      for (u32 owner = 0; owner < kRanks; ++owner) {
        meeting.filling(owner)[mine + at] = words[owner];
      }
    }
    if (!meeting.barrier()) {
      return;
    }
    for (u32 at = threadIdx.x; at < slice; at += kThreads) {
      const uint4* shares = meeting.filled(job.rank) + at;
      const uint4 result = sum<uint4>(job, [&](u32 peer) { return shares[peer * slice]; });
#pragma unroll
      for (u32 peer = 0; peer < kRanks; ++peer) {
        meeting.filling(peer)[mine + at] = result;
      }
    }
    if (!meeting.barrier()) {
      return;
    }
    for (u32 at = threadIdx.x; at < kRanks * slice; at += kThreads) {
      store(job.outputs[job.rank], first + at, job.count, meeting.filled(job.rank)[at]);
    }
  }
}

// Input and output are in peer memory. Each word has one rank that reads and writes all its copies.
KERNEL(two_shot_direct) {
  Meeting meeting(job);
  if (!meeting.greet()) {
    return;
  }
  const u64 words = word_count<uint4>(job), slice = (words + kRanks - 1) / kRanks;
  const u64 end = min(words, (job.rank + 1) * slice);
  u64 index = job.rank * slice + thread_index();
  // Memory at full speed needs several loads in flight, with no branch between them.
  constexpr u32 kDepth = kRanks <= 2 ? 4 : kRanks <= 4 ? 2 : 1;
  const u64 stride = thread_count(), reach = (kDepth - 1) * stride;
  for (; index + reach < end && is_whole<uint4>(job.inputs[0], index + reach, job.count) &&
         is_whole<uint4>(job.outputs[0], index + reach, job.count);
       index += kDepth * stride) {
    uint4 loaded[kDepth][kRanks];
#pragma unroll
    for (u32 step = 0; step < kDepth; ++step) {
#pragma unroll
      for (u32 peer = 0; peer < kRanks; ++peer) {
        loaded[step][peer] =
            reinterpret_cast<const uint4*>(job.inputs[peer])[index + step * stride];
      }
    }
#pragma unroll
    for (u32 step = 0; step < kDepth; ++step) {
      const uint4 result = sum<uint4>(job, [&](u32 peer) { return loaded[step][peer]; });
#pragma unroll
      for (u32 peer = 0; peer < kRanks; ++peer) {
        reinterpret_cast<uint4*>(job.outputs[peer])[index + step * stride] = result;
      }
    }
  }
  for (; index < end; index += stride) {
    const uint4 result =
        sum<uint4>(job, [&](u32 peer) { return load<uint4>(job.inputs[peer], index, job.count); });
#pragma unroll
    for (u32 peer = 0; peer < kRanks; ++peer) {
      store(job.outputs[peer], index, job.count, result);
    }
  }
  meeting.barrier();
}

// Partial sums travel in float32. The next rank is fewer than eight steps behind, so eight slots of
// the staging space serve in turn, and a barrier at each end keeps them from the other kernels.
KERNEL(ring) {
  using Partial = Total<uint4>;
  constexpr u32 kSlotVectors = kStagingVectors / kMostPeers;
  static_assert(kThreads * sizeof(Partial) <= kSlotVectors * sizeof(uint4));
  Meeting meeting(job);
  const auto pass_on = [&](auto& value) {
    const u32 slot = meeting.epoch % kMostPeers * kSlotVectors;
    const auto place = [&](u32 rank) {
      return reinterpret_cast<decltype(&value)>(Meeting::lane(job, rank).staging + slot) +
             threadIdx.x;
    };
    *place((job.rank + 1) % kRanks) = value;
    const bool goes_on = meeting.pass_on();
    value = *place(job.rank);
    return goes_on;
  };
  if (!meeting.greet()) {
    return;
  }
  FOR_EACH_TILE(first, word_count<uint4>(job), kRanks * kThreads) {
    const auto index = [&](u32 step) {
      return first + (job.rank + 2 * kRanks - step) % kRanks * kThreads + threadIdx.x;
    };
    Partial partial(load<uint4>(job.inputs[job.rank], index(0), job.count));
    for (u32 step = 1; step < kRanks; ++step) {
      const Partial own(load<uint4>(job.inputs[job.rank], index(step), job.count));
      if (!pass_on(partial)) {
        return;
      }
      partial.add(own);
    }
    uint4 result = partial.round(job.divisor);
    store(job.outputs[job.rank], index(kRanks - 1), job.count, result);
    for (u32 step = kRanks; step < 2 * kRanks - 1; ++step) {
      if (!pass_on(result)) {
        return;
      }
      store(job.outputs[job.rank], index(step), job.count, result);
    }
  }
  meeting.barrier();
}
