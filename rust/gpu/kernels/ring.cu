// Partial sums pass from neighbour to neighbour, and then the results do. It follows sum.cuh.

// Partial sums travel in float32. The next rank is fewer than eight steps behind, so eight slots of
// the staging space serve in turn, and a barrier at each end keeps them from the other kernels.
KERNEL(ring) {
  using Partial = Total<uint4>;
  constexpr u32 kSlotVectors = kStagingVectors / kMostPeers;
  static_assert(kThreads * sizeof(Partial) <= kSlotVectors * sizeof(uint4));
  Block block(job);
  const auto pass_on = [&](auto& value) {
    const u32 slot = block.epoch % kMostPeers * kSlotVectors;
    const auto place = [&](u32 rank) {
      return reinterpret_cast<decltype(&value)>(Block::lane(job, rank).staging + slot) +
             threadIdx.x;
    };
    *place((job.rank + 1) % kRanks) = value;
    const bool goes_on = block.pass_on();
    value = *place(job.rank);
    return goes_on;
  };
  if (!block.start_barrier()) {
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
  block.barrier();
}
