// Each rank sums a slice and gives it to all. It follows sum.cuh.

KERNEL(two_shot) {
  Block block(job);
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
        block.filling(owner)[mine + at] = words[owner];
      }
    }
    if (!block.barrier()) {
      return;
    }
    for (u32 at = threadIdx.x; at < slice; at += kThreads) {
      const uint4* shares = block.filled(job.rank) + at;
      const uint4 result = sum<uint4>(job, [&](u32 peer) { return shares[peer * slice]; });
#pragma unroll
      for (u32 peer = 0; peer < kRanks; ++peer) {
        block.filling(peer)[mine + at] = result;
      }
    }
    if (!block.barrier()) {
      return;
    }
    for (u32 at = threadIdx.x; at < kRanks * slice; at += kThreads) {
      store(job.outputs[job.rank], first + at, job.count, block.filled(job.rank)[at]);
    }
  }
}

// Input and output are in peer memory. Each word has one rank that reads and writes all its copies.
KERNEL(two_shot_direct) {
  Block block(job);
  if (!block.start_barrier()) {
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
  block.barrier();
}
