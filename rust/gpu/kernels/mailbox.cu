// Moves chunks through the mailboxes of ranks that share a GPU. It follows arithmetic.cuh.
//
// No kernel here waits. The stream does, on `Control`'s counters and for constant values, so that
// a captured graph can be replayed. Which of a mailbox's two slots is next is kept on the device.

constexpr u32 kMostPeers = 8;
// An abort raises every counter above this, which ends the stream's waits.
constexpr int kAborted = 1 << 29;
constexpr int kMismatched = -(1 << 20);

// The start of a rank's memory. Arrays are indexed by peer.
struct Control {
  int filled[kMostPeers];  // chunks from the peer that wait here
  int room[kMostPeers];    // minus the chunks of this rank's that wait there
  u32 sent[kMostPeers];
  u32 received[kMostPeers];
  u32 blocks_done[2];  // pushes and pulls may run side by side
  double factors[kMostPeers][2];
  u64 stamps[kMostPeers][2];
};
constexpr u64 kControlBytes = 512;
static_assert(sizeof(Control) <= kControlBytes);

struct Round {
  Control* controls[kMostPeers];
  u8* data[kMostPeers];
  u64 bytes[kMostPeers];  // zero for a peer that takes no part
  u64 stamps[kMostPeers];
  u64 slot_bytes;
  Factor factor;
  u32 rank;
  u32 ranks;
  ReduceOp reduce;
};

__device__ u8* slot(const Round& round, u32 owner, u32 sender, u32 turn) {
  u8* slots = reinterpret_cast<u8*>(round.controls[owner]) + kControlBytes;
  return slots + (2 * sender + turn % 2) * round.slot_bytes;
}

// Once one kernel has been skipped, no later one may pass its garbage on to a peer.
__device__ bool is_aborted(const Round& round) {
  const volatile Control* own = round.controls[round.rank];
  bool aborted = false;
  for (u32 peer = 0; peer < round.ranks; ++peer) {
    aborted |= own->filled[peer] > kAborted || own->room[peer] > kAborted;
  }
  return __syncthreads_or(aborted);
}

template <typename Word>
__device__ u64 copy_words(u8* to, const u8* from, u64 bytes) {
  const u64 words = bytes / sizeof(Word);
  for (u64 index = thread_index(); index < words; index += thread_count()) {
    reinterpret_cast<Word*>(to)[index] = reinterpret_cast<const Word*>(from)[index];
  }
  return words * sizeof(Word);
}

__device__ void copy(u8* to, const u8* from, u64 bytes) {
  const u64 alignment = reinterpret_cast<u64>(to) | reinterpret_cast<u64>(from);
  const u64 done = alignment % 16 == 0  ? copy_words<uint4>(to, from, bytes)
                   : alignment % 4 == 0 ? copy_words<u32>(to, from, bytes)
                                        : 0;
  copy_words<u8>(to + done, from + done, bytes - done);
}

// True for one thread of the grid, once what all others did is visible to it.
__device__ bool is_last(u32* blocks_done) {
  __syncthreads();
  if (threadIdx.x != 0) {
    return false;
  }
  __threadfence_system();
  const bool last = atomicInc(blocks_done, gridDim.x - 1) == gridDim.x - 1;
  if (last) {
    __threadfence_system();
  }
  return last;
}

extern "C" __global__ void push(const __grid_constant__ Round round) {
  Control* own = round.controls[round.rank];
  if (is_aborted(round)) {
    return;
  }
  for (u32 peer = 0; peer < round.ranks; ++peer) {
    if (round.bytes[peer] > 0) {
      const u32 turn = own->sent[peer];
      copy(slot(round, peer, round.rank, turn), round.data[peer], round.bytes[peer]);
      if (thread_index() == 0) {
        round.controls[peer]->factors[round.rank][turn % 2] = round.factor.get();
        round.controls[peer]->stamps[round.rank][turn % 2] = round.stamps[peer];
      }
    }
  }
  if (!is_last(&own->blocks_done[0])) {
    return;
  }
  for (u32 peer = 0; peer < round.ranks; ++peer) {
    if (round.bytes[peer] > 0) {
      ++own->sent[peer];
      atomicAdd_system(&own->room[peer], -1);
      atomicAdd_system(&round.controls[peer]->filled[round.rank], 1);
    }
  }
}

__device__ void give_back_slots(const Round& round) {
  Control* own = round.controls[round.rank];
  if (!is_last(&own->blocks_done[1])) {
    return;
  }
  for (u32 peer = 0; peer < round.ranks; ++peer) {
    if (round.bytes[peer] > 0) {
      ++own->received[peer];
      atomicAdd_system(&own->filled[peer], -1);
      atomicAdd_system(&round.controls[peer]->room[round.rank], 1);
    }
  }
}

extern "C" __global__ void pull(const __grid_constant__ Round round) {
  Control* own = round.controls[round.rank];
  if (is_aborted(round)) {
    return;
  }
  for (u32 peer = 0; peer < round.ranks; ++peer) {
    if (round.bytes[peer] > 0 && own->stamps[peer][own->received[peer] % 2] != round.stamps[peer]) {
      // The chunk is another transfer's. Only an abort raises the counter from here.
      if (thread_index() == 0) {
        atomicAdd_system(&own->filled[peer], kMismatched);
      }
      return;
    }
  }
  for (u32 peer = 0; peer < round.ranks; ++peer) {
    copy(round.data[peer], slot(round, round.rank, peer, own->received[peer]), round.bytes[peer]);
  }
  give_back_slots(round);
}

// Takes a chunk from every rank, this one too. All of `data` and `bytes` name the one output.
extern "C" __global__ void pull_and_reduce(const __grid_constant__ Round round) {
  const Control* own = round.controls[round.rank];
  if (is_aborted(round)) {
    return;
  }
  reduce_all(
      round.reduce, round.ranks,
      [&](u32 peer) {
        return reinterpret_cast<const Stored*>(slot(round, round.rank, peer, own->received[peer]));
      },
      [&](u32 peer) { return own->factors[peer][own->received[peer] % 2]; },
      reinterpret_cast<Stored*>(round.data[0]), round.bytes[0] / sizeof(Stored));
  give_back_slots(round);
}
