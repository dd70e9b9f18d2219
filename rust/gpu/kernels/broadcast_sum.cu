// Each rank pushes flagged packets to all its peers, and sums what comes. It follows sum.cuh.

// Four bytes travel with their epoch in one 64-bit store, so that seeing the one proves the other.
// Every thread always sends, so a slot never holds an epoch old enough to come round again.
KERNEL(broadcast_sum) {
  Lane& own = Block::lane(job, job.rank);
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
        auto* slot = &Block::lane(job, peer).packets[epoch % 2][job.rank][threadIdx.x];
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
