// Runs a program in which no port has more than one chunk in a lane. It follows transfers.cu.
//
// There are no rounds to plan then. The host shares the chunks out among the warps, and each warp
// minds the ports of its own transfer. The flags, slots and counters are those of `transfer`, so a
// peer may run either kernel.

// So many polls read the packets together with their flags, which saves a trip to memory. A longer
// wait would fill the link with those reads.
constexpr u32 kEagerPolls = 16;
// The loads that a thread has in flight. Shares are short, and rows without bytes cost time too.
constexpr u32 kStepDepth = 4;

// One warp's part of a transfer's chunk.
struct Share {
  u8 index;
  u8 warps;        // of the whole transfer
  u16 start, end;  // in pieces of packets
};

struct OneStep {
  Launch<kFewTransfers> launch;
  Share shares[kThreads / kWarp];
};

struct StepBlock {
  Chunk chunks[kPorts];
  Port ports[kPorts];  // as the kernel found them, kept here since a move needs all registers
  u32 busy[kPorts];    // the warps that have yet to finish with the port's slot
};

// Thread p has port p, if the transfer uses it.
struct StepWarp {
  const Queues& queues;
  const Transfer& transfer;
  StepBlock& block;
  bool has_port;

  __device__ bool has_peer() const { return has_port && port_peer() != queues.rank; }
  __device__ bool sends() const { return has_peer() && is_outgoing(); }
  __device__ bool receives() const { return has_peer() && !is_outgoing(); }

  __device__ void signal() const { block.ports[port_index()].signal(queues, transfer).send(); }

  __device__ bool has_room(Port& port) const {
    if (sends() && !port.has_room()) {
      port.freed = load_acquire(port.awaited(queues));
    }
    return !sends() || port.has_room();
  }

  // Each thread moves one packet. Says whether to go on.
  __device__ bool move_packets(const Piece& piece, Port port, u64 payload) const {
    const u64 *awaited = port.awaited(queues), due = port.flag(transfer);
    const auto read_flag = [&] { return receives() ? load_relaxed(awaited) : due; };
    const auto is_due = [&](u64 seen) { return is_raised(queues.watch, seen, due, port_peer()); };
    const auto wait = [&](auto has_packets) {
      u32 polls = 0;
      return await<true>(queues.watch, [&] {
        if (++polls > kEagerPolls && ballot(!is_due(read_flag())) != 0) {
          return false;
        }
        const u64 seen = read_flag();
        const bool has_come = packet_start(piece.start) >= piece.end || has_packets();
        return ballot(!is_due(seen) || !has_come) == 0;
      });
    };
    if (!await<true>(queues.watch, [&] { return ballot(!has_room(port)) == 0; }) ||
        !move_packet(piece, queues.rank, payload, wait)) {
      return false;
    }
    // A slot that was read needs no fence: its loads have returned, since the wait saw their flags.
    if (sends() ? piece.start == 0 : receives() && atomicSub(&block.busy[port_index()], 1) == 1) {
      signal();
    }
    return true;
  }

  // The tensors are whole, aligned vectors. Says whether to go on.
  __device__ bool move_slots(const Piece& piece, Port port) const {
    const u64 *awaited = port.awaited(queues), due = port.flag(transfer);
    // A sum in place must not overwrite what this rank has yet to publish.
    const bool is_held = has_port && port_index() == kCollect + queues.rank;
    const bool has_come = await<true>(queues.watch, [&] {
      const bool is_ready = receives()
                                ? is_raised(queues.watch, load_acquire(awaited), due, port_peer())
                            : is_held ? load_in_block(&block.busy[kPublish + queues.rank]) == 0
                                      : has_room(port);
      return ballot(!is_ready) == 0;
    });
    if (!has_come) {
      return false;
    }
    sync_warp();
    if (transfer.reduces) {
      reduce<uint4, (kStepDepth + kRanks - 1) / kRanks>(piece, queues.rank);
    } else if (piece.output || piece.target) {
      copy<uint4, kStepDepth>(piece);
    }
    sync_warp();
    if (has_port && count_down(&block.busy[port_index()]) == 0 && has_peer()) {
      if (is_outgoing()) {
        fence();
      }
      signal();
    }
    return true;
  }
};

template <bool kIsPacked>
__device__ void run_step(const OneStep& step) {
  StepBlock& block = of_block<StepBlock>();
  const Program& program = step.launch.program;
  const Queues& queues = program.queues;
  const Share share = step.shares[threadIdx.x / kWarp];
  const Transfer& transfer = step.launch.transfers[share.index];
  const u64 offset = static_cast<u64>(blockIdx.x) * transfer.chunk_bytes;
  // An empty transfer still has its flag, so that its stamp is compared.
  const bool has_chunk = offset < transfer.bytes || blockIdx.x == 0;
  const u32 bytes = has_chunk ? chunk_bytes(transfer, offset) : 0;
  const u32 start = share.start << kPackedShift, end = min(u32{share.end} << kPackedShift, bytes);

  Counters& counters = queues.state->lanes[blockIdx.x];
  const u32 is_dead = load_plain(&queues.state->is_dead);
  const StepWarp warp{queues, transfer, block, has_chunk && (transfer.ports >> port_index() & 1)};
  Port port{};
  port.turn = load_plain(&counters.turns[port_index()]);
  port.freed = load_plain(&counters.freed[port_index()]);
  port.number = load_plain(&counters.transfers[port_index()]);
  const u32 at = packet_start(start);
  const u64 payload = kIsPacked && transfer.input && at < end
                          ? load_payload(transfer.input + offset + at, end - at)
                          : 0;
  port.era = shuffle(port.number, counting_port(queues)) * kCollectiveStep;
  if (threadIdx.x < kWarp) {
    block.ports[port_index()] = port;
  }
  const bool leads = warp.has_port && start == 0;
  if (leads) {
    block.chunks[port_index()] = {offset, port.find_slot(queues, kIsPacked), port.turn + 1,
                                  share.index};
    block.busy[port_index()] = share.warps;
  }
  // After this, the counters and packets that are summed in place may be overwritten.
  if (!all_agree(is_dead == 0)) {
    return;
  }

  const Piece piece(transfer, block.chunks, offset, start, end);
  if (has_chunk &&
      !(kIsPacked ? warp.move_packets(piece, port, payload) : warp.move_slots(piece, port))) {
    return store_plain(&queues.state->is_dead, 1u);
  }
  port = block.ports[port_index()];
  if (leads) {
    if (warp.sends()) {
      port.wipe_old_packets(queues, kIsPacked ? (bytes + 7) / 8 : 0);
    }
    ++port.turn;
    // Now the look at a queue that seems full holds nothing up.
    warp.has_room(port);
    store_plain(&counters.turns[port_index()], port.turn);
    store_plain(&counters.freed[port_index()], port.freed);
  }
  count_transfers(queues, port.number + program.counts[port_index()], threadIdx.x / kWarp,
                  blockDim.x / kWarp);
}

KERNEL(transfer_packets, OneStep step) { run_step<true>(step); }
KERNEL(transfer_slots, OneStep step) { run_step<false>(step); }
