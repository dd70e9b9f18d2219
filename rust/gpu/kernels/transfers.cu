// Runs a program of transfers. It follows pieces.cuh.
//
// A block works in rounds. Its first warp, the control warp, polls all ports and picks every
// transfer whose next chunk has its data and its room. The other warps move those chunks, and
// meanwhile it signals the round before, after one fence, and plans the round after. No port waits
// for another, so neither does one peer or direction for another.

constexpr u32 kThreads = 17 * kWarp;
constexpr u32 kFewTransfers = 16, kMostTransfers = 96;

template <u32 kCapacity>
struct Launch {
  Program program;
  Transfer transfers[kCapacity];
};
static_assert(sizeof(Launch<kMostTransfers>) <= 4096, "older drivers take no larger argument");

struct Round {
  Chunk chunks[kPorts];
  // The pieces, counted up to each port. A chunk's belong to the first of its ports.
  u32 pieces_up_to[kPorts];
  bool is_last;
};

struct Block {
  Launch<kMostTransfers> launch;
  Round rounds[2];
};

__device__ u32 chunk_bytes(const Transfer& transfer, u64 offset) {
  const u64 left = transfer.bytes - offset;
  return left < transfer.chunk_bytes ? left : transfer.chunk_bytes;
}

// One thread of the control warp.
struct Control {
  const Queues& queues;
  const Transfer* transfers;
  Port port;
  bool is_alive = true;

  __device__ bool is_own() const { return port_peer() == queues.rank; }

  // Says whether this port has a part in a chunk that can move. With `may_wait`, some port has.
  __device__ bool pick(const Transfer& transfer, bool is_first, bool may_wait) {
    const bool is_busy = port.index != kNone;
    const u32 needed = transfer.ports, together = threads_with(port.index);
    // A sum in place must not overwrite what this rank has yet to publish.
    const bool is_held =
        shuffle(port.turn, kPublish + queues.rank) == port.turn && port_index() >= kCollect;
    // An idle port keeps an eye on its room, which spares the next call a poll.
    const bool polls = !is_own() && port_peer() < kRanks && (is_busy || is_outgoing());
    bool is_ready = is_own() ? !is_held : is_outgoing() && port.has_room(), moves;
    const auto any_moves = [&] {
      const u32 ready = ballot(is_ready);
      moves = is_busy && (ready & together & needed) == needed;
      return ballot(moves) != 0;
    };
    if (is_first && any_moves()) {
      return moves;
    }
    const u64 *awaited = port.awaited(queues), due = port.flag(transfer);
    is_alive = await<true>(queues.watch, [&] {
      if (polls) {
        const u64 seen = load_acquire(awaited);
        port.freed = seen;
        is_ready =
            is_outgoing() ? port.has_room() : is_raised(queues.watch, seen, due, port_peer());
      }
      return any_moves() || !may_wait;
    });
    return moves;
  }

  // Returns what this port must signal once the round is over.
  __device__ Signal plan(Round& round, bool is_first, bool may_wait) {
    const Transfer& transfer = transfers[port.index == kNone ? 0 : port.index];
    Signal signal{};
    u32 pieces = 0;
    if (pick(transfer, is_first, may_wait)) {
      if (!is_own() && is_outgoing()) {
        port.wipe_old_packets(queues, 0);
      }
      if (!is_own()) {
        signal = port.signal(queues, transfer);
      }
      if (is_outgoing() && transfer.is_packed) {
        signal.send();
        signal = {};
      }
      round.chunks[port_index()] = {port.offset, port.find_slot(queues, transfer.is_packed),
                                    port.turn + 1, port.index};
      if (__ffs(transfer.ports) - 1 == port_index() &&
          (transfer.output || transfer.target != kNone)) {
        const u32 shift = piece_shift(transfer);
        pieces = (chunk_bytes(transfer, port.offset) + (1 << shift) - 1) >> shift;
      }
      port.advance(queues, transfers);
    }
#pragma unroll
    for (u32 distance = 1; distance < kPorts; distance *= 2) {
      const u32 earlier = shuffle(pieces, (port_index() - distance) % kPorts);
      pieces += port_index() >= distance ? earlier : 0;
    }
    round.pieces_up_to[port_index()] = pieces;
    return signal;
  }

  __device__ void run(Round (&rounds)[2]) {
    Signal due{};
    for (u32 number = 0;; ++number) {
      Round& round = rounds[number % 2];
      const bool is_last = ballot(port.index != kNone) == 0;
      // Peers may be waiting for the signals that are due.
      const Signal next = is_last ? Signal{} : plan(round, number == 0, ballot(due.flag) == 0);
      if (port_index() == 0) {
        round.is_last = is_last;
      }
      if (!all_agree(is_alive)) {
        return store_plain(&queues.state->is_dead, 1u);
      }
      // A slot that was read needs no fence: its loads have returned, since their values were
      // stored.
      if (!is_outgoing()) {
        due.send();
      }
      if (ballot(is_outgoing() && due.flag) != 0) {
        fence();
        if (is_outgoing()) {
          due.send();
        }
      }
      if (is_last) {
        break;
      }
      due = next;
    }
    Counters& counters = queues.state->lanes[blockIdx.x];
    store_plain(&counters.turns[port_index()], port.turn);
    store_plain(&counters.freed[port_index()], port.freed);
  }
};

// Outgoing ports come first, so no warp waits for a packet while it holds back one of its own.
__device__ __noinline__ bool move_pieces(const Block& block, const Round& round) {
  const u32 up_to = round.pieces_up_to[port_index()], all = round.pieces_up_to[kPorts - 1];
  bool is_alive = true;
  for (u32 index = threadIdx.x / kWarp - 1; index < all; index += blockDim.x / kWarp - 1) {
    const u32 first = __ffs(ballot(up_to > index)) - 1;
    const Chunk& chunk = round.chunks[first];
    const Transfer& transfer = block.launch.transfers[chunk.index];
    const u32 shift = piece_shift(transfer);
    const u32 start = (index - (first ? round.pieces_up_to[first - 1] : 0)) << shift;
    const u32 end = min(start + (1 << shift), chunk_bytes(transfer, chunk.offset));
    const Piece piece(transfer, round.chunks, chunk.offset, start, end);
    is_alive &= move(piece, block.launch.program.queues);
  }
  return is_alive;
}

__device__ void move_rounds(const Block& block) {
  bool is_alive = true;
  for (u32 number = 0; all_agree(is_alive) && !block.rounds[number % 2].is_last; ++number) {
    is_alive = move_pieces(block, block.rounds[number % 2]);
  }
}

template <u32 kCapacity>
__device__ void run(const Launch<kCapacity>& launch) {
  Block& block = of_block<Block>();
  const Program& program = launch.program;
  State& state = *program.queues.state;
  const Counters& counters = state.lanes[blockIdx.x];
  const u32 number = load_plain(&counters.transfers[port_index()]);
  if (threadIdx.x < kWarp) {
    Control control{program.queues, block.launch.transfers};
    control.port.turn = load_plain(&counters.turns[port_index()]);
    control.port.freed = load_plain(&counters.freed[port_index()]);
    control.port.number = number;
    control.port.era = shuffle(number, counting_port(program.queues)) * kCollectiveStep;
    if (all_agree(load_plain(&state.is_dead) == 0)) {
      const bool only_counts = port_index() == counting_port(program.queues);
      control.port.left = only_counts ? 0 : block.launch.program.counts[port_index()];
      control.port.seek(control.transfers, block.launch.program.first[port_index()]);
      control.run(block.rounds);
    }
    return;
  }
  const u32 words = (sizeof(Program) + program.count * sizeof(Transfer)) / 8;
  for (u32 at = threadIdx.x - kWarp; at < words; at += blockDim.x - kWarp) {
    reinterpret_cast<u64*>(&block.launch)[at] = reinterpret_cast<const u64*>(&launch)[at];
  }
  if (all_agree(true)) {
    count_transfers(program.queues, number + block.launch.program.counts[port_index()],
                    threadIdx.x / kWarp - 1, blockDim.x / kWarp - 1);
    move_rounds(block);
  }
}

#define KERNEL(name, ...)                                   \
  extern "C" __global__ void __launch_bounds__(kThreads, 2) \
      name(const __grid_constant__ __VA_ARGS__)

// A launch takes longer with a larger argument.
KERNEL(transfer, Launch<kFewTransfers> launch) { run(launch); }
KERNEL(transfer_batch, Launch<kMostTransfers> launch) { run(launch); }

// One warp that waits until peers have come, so that the many of the next kernel need not.
KERNEL(await_transfers, Program program) {
  const Queues& queues = program.queues;
  if (load_plain(&queues.state->is_dead) != 0) {
    return;
  }
  const u32 done = load_plain(&queues.state->lanes[0].transfers[port_index()]);
  if (program.counts[port_index()] > 0 && port_peer() != queues.rank) {
    store_relaxed(&queues.flags(port_peer()).announced[far_port(queues)],
                  done + program.counts[port_index()]);
  }
  const u32* announced = &queues.flags(queues.rank).announced[port_index()];
  const bool have_come = await<true>(queues.watch, [&] {
    const u32 come = ballot(static_cast<int>(load_relaxed(announced) - done) > 0) & program.awaited;
    return come == program.awaited || (come != 0 && !program.awaits_all);
  });
  if (!have_come) {
    store_plain(&queues.state->is_dead, 1u);
  }
}

struct Meeting {
  Queues queues;
  u32 peers;                                   // a bit each
  u32 sent[kMostPeers], expected[kMostPeers];  // stamps
};

// One warp that signals some peers and waits for them, between the copies of copy engines.
KERNEL(meet, Meeting meeting) {
  const Queues& queues = meeting.queues;
  State& state = *queues.state;
  const u32 peer = threadIdx.x;
  if (!(meeting.peers >> peer & 1) || load_plain(&state.is_dead) != 0) {
    return;
  }
  const auto transfers = [&](u32 one, u32 other) {
    const u32* counts = state.lanes[0].transfers + peer;
    return load_plain(counts + one) + load_plain(counts + other);
  };
  const u32 count = load_plain(&state.meetings[peer]) + 1;
  const u64 due = flag_of(count, numbered(meeting.expected[peer], transfers(kTake, kCollect)));
  store_plain(&state.meetings[peer], count);
  store_release(&queues.flags(peer).met[count % 2][queues.rank],
                flag_of(count, numbered(meeting.sent[peer], transfers(kPut, kPublish))));
  const u64* flag = &queues.flags(queues.rank).met[count % 2][peer];
  if (!await(queues.watch,
             [&] { return is_raised(queues.watch, load_acquire(flag), due, peer); })) {
    store_plain(&state.is_dead, 1u);
  }
}
