// The instructions through which kernels reach memory that other ranks use, and each other's
// threads. All ordering is at system scope, since a peer may be on another GPU.

// All warps that wait read the host's abort word one after another, and hold up other kernels
// meanwhile. So a wait looks at it seldom.
constexpr u32 kPollsBetweenLooks = 1 << 16;

__device__ void between_polls() {}

__device__ void fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

__device__ u64 load_acquire(const u64* from) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

__device__ void store_release(u64* to, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

// Relaxed accesses go past the multiprocessor's cache. Up to 64 bits at a time are atomic.
template <typename Word>
__device__ Word load_relaxed(const Word* from) {
  Word value;
  if constexpr (sizeof(Word) == 16) {
    u32* parts = reinterpret_cast<u32*>(&value);
    asm volatile("ld.relaxed.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(parts[0]), "=r"(parts[1]), "=r"(parts[2]), "=r"(parts[3])
                 : "l"(from));
  } else {
    __builtin_assume(__isGlobal(from));
    value = *static_cast<const volatile Word*>(from);
  }
  return value;
}

template <typename Word>
__device__ void store_relaxed(Word* to, Word value) {
  __builtin_assume(__isGlobal(to));
  *static_cast<volatile Word*>(to) = value;
}

// Eight bytes, each half beside a flag in one 64-bit word, so that seeing the one proves the other.
struct alignas(16) Packet {
  u64 low, high;
};

__device__ Packet load_packet(const Packet* from) {
  Packet packet;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(packet.low), "=l"(packet.high)
               : "l"(from));
  return packet;
}

__device__ void store_packet(Packet* to, Packet packet) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(to), "l"(packet.low),
               "l"(packet.high));
}

template <typename Word>
__device__ Word load_plain(const Word* from) {
  __builtin_assume(__isGlobal(from));
  return *from;
}

template <typename Word>
__device__ void store_plain(Word* to, Word value) {
  __builtin_assume(__isGlobal(to));
  *to = value;
}

// For tensors, which pass by once. They are first to leave the cache, so staging space stays.
template <typename Word>
__device__ Word load_once(const Word* from) {
  return __ldcs(from);
}

template <typename Word>
__device__ void store_once(Word* to, Word value) {
  __stcs(to, value);
}

// A bit for each thread of the warp.
__device__ u32 ballot(bool vote) { return __ballot_sync(~0u, vote); }
__device__ u32 threads_with(u32 value) { return __match_any_sync(~0u, value); }
__device__ u32 shuffle(u32 value, u32 from) { return __shfl_sync(~0u, value, from); }

// Orders the accesses of the warp's threads, which a vote does not.
__device__ void sync_warp() { __syncwarp(); }

// Takes one off a count of the block's, and gives what is left. Whoever gets zero has seen all that
// the others did before.
__device__ u32 count_down(u32* count) {
  u32 before;
  asm volatile("atom.acq_rel.cta.add.u32 %0, [%1], -1;" : "=r"(before) : "l"(count) : "memory");
  return before - 1;
}

__device__ u32 load_in_block(const u32* count) {
  u32 value;
  asm volatile("ld.acquire.cta.u32 %0, [%1];" : "=r"(value) : "l"(count) : "memory");
  return value;
}

// A barrier for the whole block, which warps may reach from different places.
__device__ bool all_agree(bool vote) {
  u32 all;
  asm volatile(
      "{ .reg .pred own, all; setp.ne.u32 own, %1, 0; barrier.red.and.pred all, 0, own;"
      "  selp.u32 %0, 1, 0, all; }"
      : "=r"(all)
      : "r"(static_cast<u32>(vote))
      : "memory");
  return all;
}

template <typename T>
__device__ T& of_block() {
  __shared__ T shared;
  return shared;
}
