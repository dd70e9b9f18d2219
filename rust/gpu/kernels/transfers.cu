// Runs a program of transfers. It follows pieces.cuh.
//
// A block works in rounds. Its first warp polls all ports, and picks every transfer whose next
// chunk has its data and its room. All warps move those chunks. Then the first one signals, after
// one fence. No port waits for another, so neither does one peer or direction for another.

constexpr u32 kFewTransfers = 16, kMostTransfers = 96;

template <u32 kCapacity>
struct Launch {
  Program program;
  Transfer transfers[kCapacity];
};
static_assert(sizeof(Launch<kMostTransfers>) <= 4096, "older drivers take no larger argument");

struct Block {
  Launch<kMostTransfers> launch;
  Port ports[kPorts];
  // The round's pieces, counted up to each port. A chunk's belong to the first of its ports.
  u32 pieces_up_to[kPorts];
  bool goes_on;
};

__device__ u32 chunk_end(const Transfer& transfer, const Port& port) {
  const u64 left = transfer.bytes - port.offset;
  return left < transfer.chunk_bytes ? left : transfer.chunk_bytes;
}

// Waits until some chunk can move, and says whether this thread's port has a part in one.
__device__ bool plan_round(Block& block, bool is_first) {
  const Queues& queues = block.launch.program.queues;
  Port& port = block.ports[port_index()];
  const bool is_busy = port.index != kNone, is_own = port_peer() == queues.rank;
  if (ballot(is_busy) == 0) {
    block.goes_on = false;
    return false;
  }
  const Transfer& transfer = block.launch.transfers[is_busy ? port.index : 0];
  const u32 needed = transfer.ports, together = threads_with(port.index), turn = port.turn;
  // A sum in place must not overwrite what this rank has yet to publish.
  const bool is_held = shuffle(turn, kPublish + queues.rank) == turn && port_index() >= kCollect;
  // An idle port keeps an eye on its room, which spares the next call a poll.
  const bool polls = !is_own && port_peer() < kRanks && (is_busy || is_outgoing());
  const u64 *awaited = port.awaited(queues), due = port.flag(transfer);
  bool is_ready = is_own ? !is_held : is_outgoing() && turn - port.freed < kSlots, moves;
  const auto any_moves = [&] {
    const u32 ready = ballot(is_ready);
    moves = is_busy && (ready & together & needed) == needed;
    return ballot(moves) != 0;
  };
  const auto poll = [&] {
    if (polls) {
      const u64 seen = load_acquire(awaited);
      port.freed = seen;
      is_ready = is_outgoing() ? turn - static_cast<u32>(seen) < kSlots
                               : is_raised(queues.watch, seen, due, port_peer());
    }
    return any_moves();
  };
  if (!(is_first && any_moves()) && !await<true>(queues.watch, poll)) {
    store_plain(&queues.state->is_dead, 1u);
    block.goes_on = false;
    return false;
  }

  u32 pieces = 0;
  if (moves && !is_own) {
    port.slot = port.find_slot(queues, transfer.is_packed);
    if (is_outgoing()) {
      port.wipe_old_packets(queues);
    }
    if (is_outgoing() && transfer.is_packed) {
      port.signal(queues, transfer);
    }
  }
  if (moves && __ffs(needed) - 1 == port_index() && (transfer.output || transfer.target != kNone)) {
    pieces = (chunk_end(transfer, port) + piece_bytes(transfer) - 1) / piece_bytes(transfer);
  }
#pragma unroll
  for (u32 distance = 1; distance < kPorts; distance *= 2) {
    const u32 earlier = shuffle(pieces, (port_index() - distance) % kPorts);
    pieces += port_index() >= distance ? earlier : 0;
  }
  block.pieces_up_to[port_index()] = pieces;
  return moves;
}

// Outgoing ports come first, so no warp waits for a packet while it holds back one of its own.
__device__ bool move_pieces(const Block& block) {
  const u32 up_to = block.pieces_up_to[port_index()], all = block.pieces_up_to[kPorts - 1];
  bool is_alive = true;
  for (u32 index = threadIdx.x / kWarp; index < all; index += blockDim.x / kWarp) {
    const u32 first = __ffs(ballot(up_to > index)) - 1;
    const Port& port = block.ports[first];
    const Transfer& transfer = block.launch.transfers[port.index];
    const u32 start = (index - (first ? block.pieces_up_to[first - 1] : 0)) * piece_bytes(transfer);
    const Piece piece{transfer,
                      block.ports,
                      transfer.input ? transfer.input + port.offset : nullptr,
                      transfer.output ? transfer.output + port.offset : nullptr,
                      transfer.target == kNone ? nullptr : block.ports[transfer.target].slot,
                      start,
                      min(start + piece_bytes(transfer), chunk_end(transfer, port))};
    is_alive &= move(piece, block.launch.program.queues);
  }
  return is_alive;
}

// A slot that was read needs no fence: its loads have returned, since their values were stored.
__device__ void end_round(Block& block, bool has_moved) {
  const Queues& queues = block.launch.program.queues;
  Port& port = block.ports[port_index()];
  const Transfer& transfer = block.launch.transfers[has_moved ? port.index : 0];
  const bool is_remote = has_moved && port_peer() != queues.rank;
  if (is_remote && !is_outgoing()) {
    port.signal(queues, transfer);
  }
  if (is_remote && is_outgoing() && !transfer.is_packed) {
    fence();
    port.signal(queues, transfer);
  }
  if (has_moved) {
    port.advance(queues, block.launch.transfers);
  }
}

__device__ __noinline__ void run_rounds() {
  Block& block = of_block<Block>();
  const Queues& queues = block.launch.program.queues;
  const bool minds_a_port = threadIdx.x < kPorts;
  Port& port = block.ports[port_index()];
  if (minds_a_port) {
    port.seek(block.launch.transfers, block.launch.program.first[port_index()]);
  }
  for (bool is_first = true;; is_first = false) {
    const bool moves = minds_a_port && plan_round(block, is_first);
    __syncthreads();
    if (!block.goes_on) {
      break;
    }
    if (!__syncthreads_and(move_pieces(block))) {
      return store_plain(&queues.state->is_dead, 1u);
    }
    if (minds_a_port) {
      end_round(block, moves);
    }
  }
  Counters* lanes = queues.state->lanes;
  if (minds_a_port) {
    store_plain(&lanes[blockIdx.x].turns[port_index()], port.turn);
    store_plain(&lanes[blockIdx.x].freed[port_index()], port.freed);
  }
  // The lanes that had no block count the transfers too.
  for (u32 lane = blockIdx.x + threadIdx.x / kWarp * gridDim.x; lane < queues.lanes;
       lane += blockDim.x / kWarp * gridDim.x) {
    store_plain(&lanes[lane].transfers[port_index()], port.number);
  }
}

template <u32 kCapacity>
__device__ void run(const Launch<kCapacity>& launch) {
  Block& block = of_block<Block>();
  const Program& program = launch.program;
  bool is_dead = false;
  if (threadIdx.x < kPorts) {
    const Counters& counters = program.queues.state->lanes[blockIdx.x];
    Port& port = block.ports[port_index()];
    is_dead = load_plain(&program.queues.state->is_dead) != 0;
    port.turn = load_plain(&counters.turns[port_index()]);
    port.freed = load_plain(&counters.freed[port_index()]);
    port.number = load_plain(&counters.transfers[port_index()]);
    port.left = program.counts[port_index()];
    block.goes_on = true;
  } else {
    const u32 words = (sizeof(Program) + program.count * sizeof(Transfer)) / 8;
    for (u32 at = threadIdx.x - kPorts; at < words; at += blockDim.x - kPorts) {
      reinterpret_cast<u64*>(&block.launch)[at] = reinterpret_cast<const u64*>(&launch)[at];
    }
  }
  if (__syncthreads_and(!is_dead)) {
    run_rounds();
  }
}

#define KERNEL(name, ...) \
  extern "C" __global__ void __launch_bounds__(512, 2) name(const __grid_constant__ __VA_ARGS__)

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
