// How a kernel waits for its peers. It follows ptx.cuh.

constexpr u32 kMostPeers = 8;
constexpr u32 kWarp = 32;

// Words of host memory that the watchdog shares with a kernel.
struct Watch {
  const u32* abort;
  u32* stalled;     // where a replay shows that it waits
  u32* mismatched;  // one more than a peer whose flag was another call's
  u32 call;         // what a replay shows; zero outside graphs
};

// Spins until `is_ready`, or until the host aborts, which it does when the timeout is over.
// With `kAsWarp`, the warp's threads all leave together.
template <bool kAsWarp = false, typename Ready>
__device__ bool await(const Watch& watch, Ready is_ready) {
  bool is_shown = false, is_aborted = false;
  // The first block looks early, so that a replay is soon known to wait.
  const u32 first_poll = blockIdx.x == 0 ? kPollsBetweenLooks - kPollsBetweenLooks / 16 : 1;
  for (u32 polls = first_poll; !is_aborted && !is_ready(); ++polls) {
    between_polls();
    if (polls % kPollsBetweenLooks == 0) {
      is_aborted = load_relaxed(watch.abort) != 0;
      if (kAsWarp) {
        is_aborted = ballot(is_aborted) != 0;
      }
      is_shown = watch.call != 0;
      if (is_shown && load_relaxed(watch.stalled) == 0) {
        store_relaxed(watch.stalled, watch.call);
      }
    }
  }
  if (is_shown) {
    store_relaxed(watch.stalled, 0u);
  }
  return !is_aborted;
}

// A flag counts its uses, and carries the stamp: a digest of the call that raised it.
__device__ u64 flag_of(u32 count, u32 stamp) { return static_cast<u64>(count) << 32 | stamp; }

// Whether `peer` has raised the flag that is due. One with another stamp is never taken for it.
__device__ bool is_raised(const Watch& watch, u64 seen, u64 due, u32 peer) {
  if (seen != due && (seen ^ due) >> 32 == 0) {
    store_relaxed(watch.mismatched, peer + 1);
  }
  return seen == due;
}

__device__ Packet pack(u64 payload, u32 flag) {
  return {flag_of(flag, static_cast<u32>(payload)), flag_of(flag, static_cast<u32>(payload >> 32))};
}

__device__ bool has_flag(Packet packet, u32 flag) {
  return packet.low >> 32 == flag && packet.high >> 32 == flag;
}

__device__ u64 unpack(Packet packet) { return packet.high << 32 | static_cast<u32>(packet.low); }
