// How the blocks of an all-reduce meet their peers. Block b talks only to the other ranks' block b,
// through lane b of each rank's arena, so no kernel needs its grid to synchronise. Epochs live on
// the device, so a captured graph can be replayed. It follows waiting.cuh.

constexpr u32 kThreads = 512;
constexpr u32 kStagingVectors = 8192;
// A row of a norm as packets, and the groups of a warp's width in which its owners get their
// shares.
constexpr u32 kRowPackets = 4 * kThreads;
constexpr u32 kShareGroups = kRanks == 2 ? 0 : 4 * ((kThreads / kWarp + kRanks - 1) / kRanks);

struct Lane {
  u64 arrived[kMostPeers];  // the last flag that each peer has raised
  u64 padding[8];
  u32 epoch;
  u32 row_epoch;
  u32 packet_epoch;
  u32 is_dead;  // an abort cut a kernel short, so the lane must never signal again
  u64 more_padding[14];
  uint4 staging[kStagingVectors];
  Packet packets[2][kRanks][kThreads];
  Packet row_packets[2][kRowPackets + kRanks * kShareGroups * kWarp];
};
static_assert(sizeof(Lane) ==
              256 + sizeof(Lane::staging) + sizeof(Lane::packets) + sizeof(Lane::row_packets));

struct Job {
  Lane* arenas[kMostPeers];
  // The peers' entries are set only for tensors in peer memory.
  const Float* inputs[kMostPeers];
  Float* outputs[kMostPeers];
  u64 count;
  Watch watch;
  u32 stamp;
  u32 rank;
  u32 depth;  // vectors a thread moves between two barriers
  float divisor;
};

// The flag of packets whose every slot is written in every epoch, so that two bits tell them apart.
__device__ u32 packet_flag(const Job& job, u32 epoch) { return job.stamp << 2 | epoch % 4; }

// One block's view of its lane. Every thread makes the same calls.
struct Block {
  const Job& job;
  Lane& own;
  u32 epoch;
  bool is_alive;

  __device__ explicit Block(const Job& job)
      : job(job), own(lane(job, job.rank)), epoch(own.epoch), is_alive(own.is_dead == 0) {}

  __device__ static Lane& lane(const Job& job, u32 rank) { return job.arenas[rank][blockIdx.x]; }

  // The half of `rank`'s staging space that is filled before the next barrier, or was before the
  // last. A half is free again two barriers on, since peers signal only when done with the other.
  __device__ uint4* filling(u32 rank) const { return half(rank, epoch + 1); }
  __device__ uint4* filled(u32 rank) const { return half(rank, epoch); }

  // Meets all ranks, and says whether to go on. What came before is visible to them afterwards.
  __device__ bool barrier() { return meet<true>(is_peer(), threadIdx.x, threadIdx.x); }

  // The same at the start of a kernel, which has written nothing yet.
  __device__ bool start_barrier() { return meet<false>(is_peer(), threadIdx.x, threadIdx.x); }

  // Signals the next rank, and waits for the previous one.
  __device__ bool pass_on() {
    return meet<true>(threadIdx.x == 0, (job.rank + 1) % kRanks, (job.rank + kRanks - 1) % kRanks);
  }

 private:
  __device__ bool is_peer() const { return threadIdx.x < kRanks && threadIdx.x != job.rank; }

  __device__ uint4* half(u32 rank, u32 of_epoch) const {
    return lane(job, rank).staging + of_epoch % 2 * (kStagingVectors / 2);
  }

  template <bool kReleases>
  __device__ bool meet(bool takes_part, u32 to, u32 from) {
    ++epoch;
    __syncthreads();
    if (takes_part && is_alive) {
      u64* flag = &lane(job, to).arrived[job.rank];
      const u64 due = flag_of(epoch, job.stamp);
      kReleases ? store_release(flag, due) : store_relaxed(flag, due);
      is_alive = await(job.watch, [&] {
        const u64 seen = load_acquire(&own.arrived[from]);
        // A peer that is ahead has compared the two stamps already.
        return is_raised(job.watch, seen, due, from) || static_cast<int>((seen >> 32) - epoch) > 0;
      });
    }
    is_alive = __syncthreads_and(is_alive);
    if (threadIdx.x == 0) {
      own.epoch = epoch;
      own.is_dead = !is_alive;
    }
    return is_alive;
  }
};
