// Each rank reads all its peers and sums. It follows sum.cuh.

KERNEL(gather_sum) {
  Block block(job);
  const u32 tile = job.depth * kThreads;
  FOR_EACH_TILE(first, word_count<uint4>(job), tile) {
    for (u32 at = threadIdx.x; at < tile; at += kThreads) {
      block.filling(job.rank)[at] = load<uint4>(job.inputs[job.rank], first + at, job.count);
    }
    if (!block.barrier()) {
      return;
    }
    for (u32 at = threadIdx.x; at < tile; at += kThreads) {
      store(job.outputs[job.rank], first + at, job.count,
            sum<uint4>(job, [&](u32 peer) { return block.filled(peer)[at]; }));
    }
  }
}

// The input is in peer memory, and may be the output too: it is written once all have read it.
KERNEL(gather_sum_direct) {
  constexpr u32 kDepth = 4;
  Block block(job);
  if (!block.start_barrier()) {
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
    if (!block.barrier()) {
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
