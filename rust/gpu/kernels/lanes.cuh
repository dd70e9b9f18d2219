// How the blocks of an all-reduce meet their peers. Block b talks only to the other ranks' block b,
// through lane b of each rank's arena, so no kernel needs its grid to synchronise. Epochs live on
// the device, so a captured graph can be replayed. All ordering is at system scope.

constexpr u32 kMostPeers = 8;
constexpr u32 kThreads = 512;
constexpr u32 kStagingVectors = 8192;

struct Lane {
  u64 arrived[kMostPeers];  // the last epoch that each peer has signalled
  u64 padding[8];
  u64 epoch;
  u32 packet_epoch;
  u32 is_dead;  // an abort cut a kernel short, so the lane must never signal again
  u64 more_padding[14];
  uint4 staging[kStagingVectors];
  ulonglong2 packets[2][kRanks][kThreads];
};
static_assert(sizeof(Lane) == 256 + 16 * (kStagingVectors + 2 * kRanks * kThreads));

struct Job {
  Lane* arenas[kMostPeers];
  // The peers' entries are set only for tensors in peer memory.
  const Float* inputs[kMostPeers];
  Float* outputs[kMostPeers];
  u64 count;
  const volatile u32* abort;  // in host memory
  volatile u32* stalled;      // in host memory: where a replay shows the watchdog that it waits
  u32 call;                   // what it shows there; zero outside graphs
  u32 rank;
  u32 depth;  // vectors a thread moves between two barriers
  float divisor;
};

// Spins until `is_ready`, or until the host aborts, which it does when the timeout is over.
template <typename Ready>
__device__ bool await(const Job& job, Ready is_ready) {
  constexpr u32 kPollsBetweenLooks = 4096;
  bool is_shown = false, is_aborted = false;
  for (u32 polls = 1; !is_aborted && !is_ready(); ++polls) {
    if (polls % kPollsBetweenLooks == 0) {
      is_aborted = *job.abort != 0;
      is_shown = job.call != 0;
      if (is_shown && *job.stalled == 0) {
        *job.stalled = job.call;
      }
    }
  }
  if (is_shown) {
    *job.stalled = 0;
  }
  return !is_aborted;
}

// One block's view of its lane. Every thread makes the same calls.
struct Block {
  const Job& job;
  Lane& own;
  u64 epoch;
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

  __device__ uint4* half(u32 rank, u64 of_epoch) const {
    return lane(job, rank).staging + of_epoch % 2 * (kStagingVectors / 2);
  }

  template <bool kReleases>
  __device__ bool meet(bool takes_part, u32 to, u32 from) {
    ++epoch;
    __syncthreads();
    if (takes_part && is_alive) {
      u64* flag = &lane(job, to).arrived[job.rank];
      if (kReleases) {
        asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(flag), "l"(epoch) : "memory");
      } else {
        asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(flag), "l"(epoch) : "memory");
      }
      is_alive = await(job, [&] {
        u64 seen;
        asm volatile("ld.acquire.sys.global.u64 %0, [%1];"
                     : "=l"(seen)
                     : "l"(&own.arrived[from])
                     : "memory");
        return seen >= epoch;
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
