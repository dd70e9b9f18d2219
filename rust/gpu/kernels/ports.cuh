// The queues through which transfers move, as one block sees them. It follows waiting.cuh.
//
// Block b talks only to the other ranks' block b, through lane b, so no grid needs to synchronise.
// In a lane, a rank has a queue to each peer, which lies in that peer's memory, and one to all of
// them, which lies in its own. An end of a queue is a port, and thread p of the control warp minds
// port p. Counters live on the device, so a captured graph can be replayed.

// Each kind of port has one for every rank. A put meets a take, and a publish meets a collect.
constexpr u32 kPut = 0, kPublish = 8, kTake = 16, kCollect = 24, kPorts = 32;
constexpr u8 kNone = 255;

constexpr u32 kSlots = 4;
// Small chunks travel as packets, in slots of their own, where no data can pass for a flag.
constexpr u32 kSlotPackets = 512;

// Bytes that go from `input` or the `source` port, to `output` and the `target` port.
struct Transfer {
  const u8* input;
  u8* output;
  u64 bytes;
  u32 ports;  // all that it needs at once, a bit each
  u32 stamp;
  u32 chunk_bytes;
  u8 source;  // for a reduction, that of rank 0; the input stands in for this rank's
  u8 target;
  ReduceOp reduce;
  bool reduces : 1;
  bool is_packed : 1;
  bool is_collective : 1;
};

// What peers write for one lane of a rank.
struct alignas(1024) Flags {
  u64 filled[kSlots][kPorts / 2];  // by incoming port
  u64 freed[kPorts / 2];           // by outgoing port: the chunks that the peer is done with
  u32 announced[kPorts];           // the transfers that the peer has launched, where that is asked
  u64 met[2][kMostPeers];
};

struct Counters {
  u32 turns[kPorts];      // chunks so far
  u32 freed[kPorts];      // as last seen in the flags
  u32 transfers[kPorts];  // on all lanes together, so that no call is taken for an earlier one
};

// What only this rank's kernels use, in its GPU's memory.
struct State {
  u32 is_dead;  // an abort cut a kernel short, so nothing may be signalled again
  u32 meetings[kMostPeers];
  alignas(128) Counters lanes[1];
};

struct Queues {
  u8* memory[kMostPeers];  // each rank's flags, then its packets, then its slots
  State* state;
  Watch watch;
  u32 packets_at;
  u32 slots_at;
  u32 slot_bytes;
  u32 lanes;
  u32 rank;

  __device__ Flags& flags(u32 owner) const {
    return reinterpret_cast<Flags*>(memory[owner])[blockIdx.x];
  }
};

// A launch's transfers follow it. Each port goes through those that need it, in order.
struct Program {
  Queues queues;
  u32 count;
  u32 awaited;  // the ports that `await_transfers` looks at
  bool awaits_all;
  u8 first[kPorts];
  u8 counts[kPorts];
};

__device__ u32 port_index() { return threadIdx.x % kPorts; }
__device__ u32 port_peer() { return threadIdx.x % kMostPeers; }
__device__ bool is_outgoing() { return port_index() < kTake; }
__device__ u32 far_port(const Queues& queues) {
  return (port_index() ^ kTake) - port_peer() + queues.rank;
}

// A rank takes nothing from itself, so that port's counts are those of the collectives.
__device__ u32 counting_port(const Queues& queues) { return kTake + queues.rank; }

// A port's count misses the collectives that pass it by, as those with another root may.
constexpr u32 kCollectiveStep = 0x85ebca6b;

// The warps of a block share this work. The lanes that have no block count the transfers too.
__device__ void count_transfers(const Queues& queues, u32 total, u32 warp, u32 warps) {
  for (u32 lane = blockIdx.x + warp * gridDim.x; lane < queues.lanes; lane += warps * gridDim.x) {
    store_plain(&queues.state->lanes[lane].transfers[port_index()], total);
  }
}

// Two calls that are alike get different stamps.
__device__ u32 numbered(u32 stamp, u32 number) { return stamp + number * 0x9e3779b1; }

// A store that tells a port's far end that a slot is filled, or free again.
struct Signal {
  u64* flag;  // null if there is none
  u64 value;

  __device__ void send() const {
    if (flag) {
      store_relaxed(flag, value);
    }
  }
};

// What a port has to do in one round.
struct Chunk {
  u64 offset;  // in its transfer
  u8* slot;
  u32 packet_flag;
  u32 index;  // of its transfer
};

struct Port {
  u64 offset;  // of the chunk that is next, in its transfer
  u32 turn;
  u32 freed;
  u32 number;
  u32 era;    // what the collectives of earlier launches add to a collective's stamp
  u32 index;  // of its transfer, or kNone
  u32 left;   // the transfers that it has yet to pass, this one too

  // Goes on to the first transfer from `start` in which this lane has a chunk.
  __device__ void seek(const Transfer* transfers, u32 start) {
    for (index = start; left > 0; ++index) {
      const Transfer& transfer = transfers[index];
      if (transfer.ports >> port_index() & 1) {
        offset = static_cast<u64>(blockIdx.x) * transfer.chunk_bytes;
        // An empty transfer still has its flag, so that its stamp is compared.
        if (offset < transfer.bytes || blockIdx.x == 0) {
          return;
        }
        ++number, --left;
      }
    }
    index = kNone;
  }

  __device__ void advance(const Queues& queues, const Transfer* transfers) {
    ++turn;
    offset += static_cast<u64>(queues.lanes) * transfers[index].chunk_bytes;
    if (offset >= transfers[index].bytes) {
      ++number, --left;
      seek(transfers, index + 1);
    }
  }

  // A peer that does not read a chunk may free it before all of it is written.
  __device__ bool has_room() const { return static_cast<int>(turn - freed) < int{kSlots}; }

  __device__ u64 flag(const Transfer& transfer) const {
    return flag_of(turn + 1, numbered(transfer.stamp + (transfer.is_collective ? era : 0), number));
  }

  __device__ u8* find_slot(const Queues& queues, bool is_packed) const {
    const u32 kind = port_index() - port_peer();
    const u32 owner = kind == kPut || kind == kCollect ? port_peer() : queues.rank;
    const u32 sender = is_outgoing() ? queues.rank : port_peer();
    const u32 place = (blockIdx.x * kRanks + sender) * kSlots + turn % kSlots;
    return queues.memory[owner] + (is_packed
                                       ? queues.packets_at + place * kSlotPackets * sizeof(Packet)
                                       : queues.slots_at + place * queues.slot_bytes);
  }

  // The word that this port waits on.
  __device__ const u64* awaited(const Queues& queues) const {
    const Flags& own = queues.flags(queues.rank);
    return is_outgoing() ? &own.freed[port_index()]
                         : &own.filled[turn % kSlots][port_index() - kTake];
  }

  __device__ Signal signal(const Queues& queues, const Transfer& transfer) const {
    Flags& far = queues.flags(port_peer());
    return is_outgoing()
               ? Signal{&far.filled[turn % kSlots][far_port(queues) - kTake], flag(transfer)}
               : Signal{&far.freed[far_port(queues)], turn + 1};
  }

  // A packet's flag is its turn, which comes round again. So no packet is left to grow that old.
  // Those before `first` are this turn's.
  __device__ void wipe_old_packets(const Queues& queues, u32 first) const {
    constexpr u32 kTurnsBetweenWipes = 1 << 30;
    if (turn % kTurnsBetweenWipes < kSlots) {
      Packet* packets = reinterpret_cast<Packet*>(find_slot(queues, true));
#pragma unroll 1
      for (u32 at = first; at < kSlotPackets; ++at) {
        store_packet(packets + at, pack(0, turn));
      }
      fence();
    }
  }
};
