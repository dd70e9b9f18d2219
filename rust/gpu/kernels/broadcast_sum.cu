// Each rank pushes flagged packets to all its peers, and sums what comes. It follows sum.cuh.

// Every thread always sends, so a slot never holds an epoch old enough to come round again.
KERNEL(broadcast_sum) {
  Lane& own = Block::lane(job, job.rank);
  u32 epoch = own.packet_epoch;
  bool is_alive = own.is_dead == 0;
  FOR_EACH_TILE(first, word_count<u64>(job), kThreads) {
    const u64 index = first + threadIdx.x;
    const u64 mine = load<u64>(job.inputs[job.rank], index, job.count);
    if (!is_alive) {
      break;
    }
    const u32 flag = packet_flag(job, ++epoch);
#pragma unroll
    for (u32 peer = 0; peer < kRanks; ++peer) {
      if (peer != job.rank) {
        store_packet(&Block::lane(job, peer).packets[epoch % 2][job.rank][threadIdx.x],
                     pack(mine, flag));
      }
    }
    u64 total;
    is_alive = sum_packets(job, flag, mine, total,
                           [&](u32 peer) { return &own.packets[epoch % 2][peer][threadIdx.x]; });
    if (is_alive) {
      store(job.outputs[job.rank], index, job.count, total);
    }
  }
  is_alive = __syncthreads_and(is_alive);
  if (threadIdx.x == 0) {
    own.packet_epoch = epoch;
    own.is_dead = !is_alive;
  }
}
