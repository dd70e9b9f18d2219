// Runs a program that is all packets, with no port in two transfers. It follows transfers.cu.
//
// A lane then has at most one chunk for each port, so there are no rounds to plan. Each thread
// moves one packet, and each warp minds the ports of its own transfer. The flags, slots and
// counters are those of `transfer`, so a peer may run either kernel.

// So many polls read the packets together with their flags, which saves a trip to memory. A longer
// wait would fill the link with those reads.
constexpr u32 kEagerPolls = 16;

struct PacketBlock {
  Chunk chunks[kPorts];
  u32 readers[kPorts];  // the warps that have yet to read an incoming port's slot
};

// One warp's piece of a transfer. Thread p has port p, if the transfer uses it.
struct PacketWarp {
  const Queues& queues;
  const Transfer& transfer;
  Port port;
  bool has_port;

  __device__ bool has_peer() const { return has_port && port_peer() != queues.rank; }
  __device__ bool sends() const { return has_peer() && is_outgoing(); }
  __device__ bool receives() const { return has_peer() && !is_outgoing(); }

  __device__ bool await_room() {
    return await<true>(queues.watch, [&] {
      if (sends() && !port.has_room()) {
        port.freed = load_acquire(port.awaited(queues));
      }
      return ballot(sends() && !port.has_room()) == 0;
    });
  }

  // Says whether to go on.
  __device__ bool move(const Piece& piece, u64 payload) {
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
    return await_room() && move_packet(piece, queues.rank, payload, wait);
  }
};

// The block has equally many warps for each transfer.
KERNEL(transfer_packets, Launch<kFewTransfers> launch) {
  PacketBlock& block = of_block<PacketBlock>();
  const Program& program = launch.program;
  const Queues& queues = program.queues;
  const u32 index = threadIdx.x / kWarp % program.count;
  const u32 start = threadIdx.x / kWarp / program.count << kPackedShift;
  const Transfer& transfer = launch.transfers[index];
  const u64 offset = static_cast<u64>(blockIdx.x) * transfer.chunk_bytes;
  const u32 end = offset < transfer.bytes ? chunk_bytes(transfer, offset) : 0;
  // An empty transfer still has its flag, so that its stamp is compared.
  const u32 pieces = max((end + (1 << kPackedShift) - 1) >> kPackedShift, u32{blockIdx.x == 0});
  const bool has_piece = start >> kPackedShift < pieces;

  Counters& counters = queues.state->lanes[blockIdx.x];
  const u32 is_dead = load_plain(&queues.state->is_dead);
  PacketWarp warp{queues, transfer, {}, has_piece && (transfer.ports >> port_index() & 1)};
  Port& port = warp.port;
  port.turn = load_plain(&counters.turns[port_index()]);
  port.freed = load_plain(&counters.freed[port_index()]);
  port.number = load_plain(&counters.transfers[port_index()]);
  const u32 at = packet_start(start);
  const u64 payload =
      transfer.input && at < end ? load_payload(transfer.input + offset + at, end - at) : 0;
  port.era = shuffle(port.number, counting_port(queues)) * kCollectiveStep;
  const bool leads = warp.has_port && start == 0;
  if (leads) {
    block.chunks[port_index()] = {offset, port.find_slot(queues, true), port.turn + 1, index};
    block.readers[port_index()] = pieces;
  }
  // After this, the counters and a tensor that is summed in place may be overwritten.
  if (!all_agree(is_dead == 0)) {
    return;
  }

  if (has_piece && !warp.move({transfer, block.chunks, offset, start, end}, payload)) {
    return store_plain(&queues.state->is_dead, 1u);
  }
  // A slot that was read needs no fence: its loads have returned, since the wait saw their flags.
  if (warp.sends() ? leads : warp.receives() && atomicSub(&block.readers[port_index()], 1) == 1) {
    port.signal(queues, transfer).send();
  }
  if (leads) {
    if (warp.sends()) {
      port.wipe_old_packets(queues, (end + 7) / 8);
    }
    store_plain(&counters.turns[port_index()], port.turn + 1);
    store_plain(&counters.freed[port_index()], port.freed);
  }
  count_transfers(queues, port.number + program.counts[port_index()], threadIdx.x / kWarp,
                  blockDim.x / kWarp);
}
