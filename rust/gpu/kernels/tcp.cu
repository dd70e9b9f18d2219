// Moves tensors through rings in pinned memory, whose other ends are sockets. It follows
// frames.cuh.
//
// Each block is a lane, with a ring of its own to and from each peer. The tiles of a transfer take
// turns among the lanes. A block works in rounds: one thread for each ring looks whether a frame
// can move, and then all threads move those that can. So no transfer waits for another, nor block
// for block. All state is in the rings, so a captured kernel can be replayed.

constexpr u32 kMostTransfers = 64;  // in each direction
constexpr u32 kRingBytes = 256 << 10;
// The host sets it in its count of a ring once the connection has ended.
constexpr u64 kClosed = 1ull << 63;
// A shorter transfer takes longer to code than that saves.
constexpr u64 kShortestWorthCoding = 32 << 10;
// After so many rounds without work, a lane naps between its looks and heeds an abort.
constexpr u32 kEagerRounds = 32;
// A nap grows with the wait, so that it adds only a small part to it.
constexpr u32 kNapNanosecondsARound = 64, kLongestNap = 16384;

// As in rsccl_net::tcp.
struct Ring {
  alignas(128) u64 head;
  alignas(128) u64 tail;
  u32 flusher;  // the ticket of a kernel that waits for what earlier ones send here, or zero
  alignas(128) uint4 vectors[kRingBytes / 16];
};

enum class Fault : u32 { None, Closed, Mismatch, Malformed };

// The GPU reads an address of host memory for one thread at a time, and other kernels' accesses
// wait behind those reads. So no two lanes look at the same word.
struct alignas(128) LaneReport {
  volatile u32 is_aborted;
  volatile u32 finished;  // the ticket of the last kernel
  volatile Fault fault;
  Ring* rings;
  Stamp expected;
  Stamp found;
};

struct Transfer {
  Ring* rings;  // one for each lane
  u8* data;
  u64 bytes;
};

struct Job {
  LaneReport* reports;
  u64 call[3];
  // Only for a sum. Its own term comes at `place` among the receives.
  const u8* own;
  u8* output;
  u32 place;
  float divisor;
  u32 ticket;  // zero in a graph
  u32 lanes;
  u32 counts[2];
  Format format;
  bool always_codes;
  bool overwrites_sends;
  DType term;
  DType result;
  // Sends, then receives. Those on one ring stand together, in their order.
  Transfer transfers[2 * kMostTransfers];
  int tags[2 * kMostTransfers];
};

// What a ring can move in this round.
struct Move {
  u64 offset;
  u64 position;
  u32 transfer;
  u32 frame_bytes;  // zero if nothing; for a send, the most
};

struct Block {
  Frame frame;
  Move moves[2 * kMostTransfers];
  u32 has_fault;
  u32 is_aborted;
};

__device__ u64 first_offset() { return static_cast<u64>(blockIdx.x) * kTileBytes; }

__device__ u32 tile_bytes(const Transfer& transfer, u64 offset) {
  return min(transfer.bytes - offset, static_cast<u64>(kTileBytes));
}

__device__ Stamp stamp_of(const Job& job, u32 index) {
  return {{job.call[0], job.call[1], job.call[2]}, job.transfers[index].bytes, job.tags[index]};
}

__device__ uint4* vector_in(Ring* ring, u64 position, u32 index) {
  return &ring->vectors[(position / 16 + index) % (kRingBytes / 16)];
}

// The lane does nothing more after this but wait for the abort.
__device__ void report(const Job& job, Block& block, Fault fault, u32 index, const Stamp& found) {
  if (atomicOr(&block.has_fault, 1) == 0) {
    LaneReport& lane = job.reports[blockIdx.x];
    lane.rings = job.transfers[index].rings;
    lane.expected = stamp_of(job, index);
    lane.found = found;
    fence();
    lane.fault = fault;
  }
}

// What is wrong with the header of the tile at `offset` of a receive.
__device__ Fault fault_of(const Job& job, const Header& header, u32 index, u64 offset) {
  const Stamp ours = stamp_of(job, index), theirs = header.stamp;
  if (ours.call[0] != theirs.call[0] || ours.call[1] != theirs.call[1] ||
      ours.call[2] != theirs.call[2] || ours.bytes != theirs.bytes || ours.tag != theirs.tag) {
    return Fault::Mismatch;
  }
  return is_sound(header, tile_bytes(job.transfers[index], offset)) ? Fault::None
                                                                    : Fault::Malformed;
}

// A thread's place in the ring that it looks after, if any: that of the transfer at its own index.
struct Cursor {
  Ring* ring = nullptr;
  u64 offset = first_offset();
  // This end's count of the ring, and the host's as last seen.
  u64 position = 0;
  u64 limit = 0;
  u32 transfer = threadIdx.x;
  bool has_tiles = false;
  bool has_moved = false;
  // It sends, and does not leave the wait for its socket to a later kernel.
  bool flushes = false;
  // Each look at host memory takes microseconds, and the constructor has just had one.
  bool is_fresh = true;

  __device__ static bool sends() { return threadIdx.x < kMostTransfers; }

  __device__ static bool exists(const Job& job, u32 index) {
    return index < (sends() ? job.counts[0] : kMostTransfers + job.counts[1]);
  }

  __device__ explicit Cursor(const Job& job) {
    if (!exists(job, transfer) ||
        (transfer % kMostTransfers > 0 &&
         job.transfers[transfer - 1].rings == job.transfers[transfer].rings)) {
      return;
    }
    find_tile(job);
    if (has_tiles) {
      ring = job.transfers[transfer].rings + blockIdx.x;
      position = load_relaxed(own_count());
      const u32 flusher = sends() ? load_relaxed(&ring->flusher) : 0;
      limit = load_acquire(hosts_count());
      // If it receives too, the next call's bytes in some lanes could overtake its own in others.
      // The peer could not answer before both had come, and the two would send in turns.
      const bool hands_over =
          job.counts[1] == 0 && job.ticket != 0 && flusher != 0 && flusher != job.ticket;
      flushes = sends() && !hands_over;
    }
  }

  __device__ u64* own_count() const { return sends() ? &ring->head : &ring->tail; }
  __device__ u64* hosts_count() const { return sends() ? &ring->tail : &ring->head; }

  __device__ void find_tile(const Job& job) {
    while (offset >= job.transfers[transfer].bytes && exists(job, transfer + 1) &&
           job.transfers[transfer + 1].rings == job.transfers[transfer].rings) {
      ++transfer;
      offset = first_offset();
    }
    has_tiles = offset < job.transfers[transfer].bytes;
  }

  __device__ void advance(const Job& job, u32 bytes) {
    position += bytes;
    offset += job.lanes * kTileBytes;
    has_moved = true;
    find_tile(job);
  }

  // Whether the host's count has reached `goal`.
  __device__ bool reaches(const Job& job, Block& block, long long goal) {
    if (!is_fresh && static_cast<long long>(limit & ~kClosed) < goal) {
      limit = load_acquire(hosts_count());
    }
    const bool has_reached = static_cast<long long>(limit & ~kClosed) >= goal;
    if (!has_reached && (limit & kClosed)) {
      report(job, block, Fault::Closed, transfer, {});
    }
    return has_reached;
  }

  // How many bytes hold the next frame, if all of it has come.
  __device__ u32 arrived(const Job& job, Block& block) {
    if (!reaches(job, block, position + kHeaderBytes)) {
      return 0;
    }
    // A short transfer is spared a look at its header alone.
    const u64 length = job.transfers[transfer].bytes;
    if (length < kShortestWorthCoding && (limit & ~kClosed) >= position + frame_bytes(length)) {
      return frame_bytes(length);
    }
    union {
      uint4 vectors[kHeaderBytes / 16];
      Header header;
    } start;
#pragma unroll
    for (u32 index = 0; index < kHeaderBytes / 16; ++index) {
      start.vectors[index] = load_relaxed(vector_in(ring, position, index));
    }
    if (const Fault fault = fault_of(job, start.header, transfer, offset); fault != Fault::None) {
      report(job, block, fault, transfer, start.header.stamp);
      return 0;
    }
    const u32 bytes = frame_bytes(start.header.payload);
    return reaches(job, block, position + bytes) ? bytes : 0;
  }

  // Tells the host of the last round, and plans the next. Says whether the ring has work left.
  __device__ bool poll(const Job& job, Block& block) {
    if (has_moved && sends()) {
      store_release(own_count(), position);
    } else if (has_moved) {
      // The frame is in shared memory, so no read of it is still under way.
      store_relaxed(own_count(), position);
    }
    has_moved = false;
    u32 bytes = 0;
    if (has_tiles && sends()) {
      bytes = reaches(job, block, position + kLongestFrame - kRingBytes) ? kLongestFrame : 0;
    } else if (has_tiles) {
      bytes = arrived(job, block);
    }
    is_fresh = false;
    block.moves[threadIdx.x] = {offset, position, transfer, bytes};
    // A send is over once its socket has it, since the process may then exit.
    return has_tiles || (flushes && !reaches(job, block, position));
  }
};

// Says whether there were any.
__device__ bool send_tiles(const Job& job, Block& block, Cursor& cursor) {
  const u8* packed = nullptr;
  u32 last = 0;
  for (u32 index = 0; index < job.counts[0]; ++index) {
    const Move move = block.moves[index];
    if (move.frame_bytes == 0) {
      continue;
    }
    const Transfer& transfer = job.transfers[move.transfer];
    // A tile that goes to several peers is packed once.
    if (transfer.data + move.offset != packed || transfer.data != job.transfers[last].data ||
        transfer.bytes != job.transfers[last].bytes || job.tags[move.transfer] != job.tags[last]) {
      const bool codes = job.always_codes || transfer.bytes >= kShortestWorthCoding;
      packed = transfer.data + move.offset;
      last = move.transfer;
      pack(block.frame, packed, tile_bytes(transfer, move.offset),
           codes ? job.format : Format::Plain, stamp_of(job, last));
    }
    const u32 bytes = frame_bytes(block.frame.header.payload);
    for (u32 vector = threadIdx.x; vector < bytes / 16; vector += kThreads) {
      *vector_in(transfer.rings + blockIdx.x, move.position, vector) = block.frame.vectors[vector];
    }
    if (threadIdx.x == index) {
      cursor.advance(job, bytes);
    }
  }
  return packed != nullptr;
}

// Gives each thread its group of the tile that has come for the receive at `index`.
__device__ bool receive_tile(const Job& job, Block& block, Cursor& cursor, u32 index,
                             Group& group) {
  constexpr u32 kLoads = (kLongestFrame / 16 + kThreads - 1) / kThreads;
  const Move move = block.moves[index];
  const Transfer& transfer = job.transfers[move.transfer];
  // A read of host memory takes long, so all are under way before the first is used.
  uint4 vectors[kLoads];
#pragma unroll
  for (u32 i = 0; i < kLoads; ++i) {
    const u32 vector = i * kThreads + threadIdx.x;
    if (vector < move.frame_bytes / 16) {
      vectors[i] = load_relaxed(vector_in(transfer.rings + blockIdx.x, move.position, vector));
    }
  }
  __syncthreads();
#pragma unroll
  for (u32 i = 0; i < kLoads; ++i) {
    const u32 vector = i * kThreads + threadIdx.x;
    if (vector < move.frame_bytes / 16) {
      block.frame.vectors[vector] = vectors[i];
    }
  }
  __syncthreads();
  const Header& header = block.frame.header;
  Fault fault = fault_of(job, header, move.transfer, move.offset);
  if (fault == Fault::None && !unpack(block.frame, tile_bytes(transfer, move.offset), group)) {
    fault = Fault::Malformed;
  }
  if (threadIdx.x == index && fault == Fault::None) {
    cursor.advance(job, frame_bytes(header.payload));
  } else if (threadIdx.x == index) {
    report(job, block, fault, move.transfer, header.stamp);
  }
  return fault == Fault::None;
}

// Runs `receive` in each round, after the sends. It says whether it has moved anything.
template <typename Receive>
__device__ void run_rounds(const Job& job, Block& block, Receive receive) {
  constexpr u32 kWatcher = 2 * kMostTransfers;
  if (threadIdx.x == kWatcher) {
    block.has_fault = 0;
    block.is_aborted = job.reports[blockIdx.x].is_aborted;
  }
  Cursor cursor(job);
  for (u32 idle_rounds = 0;;) {
    __syncthreads();
    if (threadIdx.x == kWatcher && idle_rounds >= kEagerRounds) {
      block.is_aborted = job.reports[blockIdx.x].is_aborted;
      __nanosleep(idle_rounds * kNapNanosecondsARound);
    }
    if (!__syncthreads_or(threadIdx.x < kWatcher && cursor.poll(job, block)) || block.is_aborted) {
      break;
    }
    bool is_idle = block.has_fault;
    if (!is_idle) {
      const bool has_sent = send_tiles(job, block, cursor);
      is_idle = !receive(cursor) && !has_sent;
    }
    idle_rounds = is_idle ? min(idle_rounds + 1, kLongestNap / kNapNanosecondsARound) : 0;
  }
  if (threadIdx.x == 0 && job.ticket != 0) {
    job.reports[blockIdx.x].finished = job.ticket;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) exchange(const __grid_constant__ Job job) {
  __shared__ Block block;
  run_rounds(job, block, [&](Cursor& cursor) {
    bool has_received = false;
    for (u32 index = kMostTransfers; index < kMostTransfers + job.counts[1]; ++index) {
      const Move move = block.moves[index];
      Group group;
      if (move.frame_bytes > 0 && receive_tile(job, block, cursor, index, group)) {
        const Transfer& transfer = job.transfers[move.transfer];
        store(transfer.data + move.offset + threadIdx.x * kGroupBytes,
              own_bytes(tile_bytes(transfer, move.offset)), group);
        has_received = true;
      }
    }
    return has_received;
  });
}

__device__ float widened(DType dtype, u32 bits) {
  Half half;
  half.bits = bits;
  return dtype == DType::F16 ? static_cast<float>(half) : __uint_as_float(bits << 16);
}

__device__ u32 rounded(DType dtype, float value) {
  return dtype == DType::F16 ? Half(value).bits : BFloat(value).bits;
}

// Adds up the tiles at `offset`, which have all come.
__device__ void sum_tile(const Job& job, Block& block, Cursor& cursor, u64 offset) {
  const u32 count = own_bytes(tile_bytes(job.transfers[kMostTransfers], offset));
  const u64 start = offset + threadIdx.x * kGroupBytes;
  Group group;
  float totals[2 * kGroupWords];
#pragma unroll
  for (u32 i = 0; i < 2 * kGroupWords; ++i) {
    totals[i] = -0.0f;
  }
  for (u32 term = 0; term <= job.counts[1]; ++term) {
    if (term == job.place) {
      load(job.own + start, count, group);
    } else if (!receive_tile(job, block, cursor, kMostTransfers + term - (term > job.place),
                             group)) {
      return;
    }
#pragma unroll
    for (u32 word = 0; word < kGroupWords; ++word) {
      if (job.term == DType::F32) {
        totals[word] += __uint_as_float(group[word]);
      } else {
        totals[2 * word] += widened(job.term, group[word] & 0xffff);
        totals[2 * word + 1] += widened(job.term, group[word] >> 16);
      }
    }
  }
  if (job.divisor != 1) {
#pragma unroll
    for (u32 i = 0; i < 2 * kGroupWords; ++i) {
      totals[i] /= job.divisor;
    }
  }
#pragma unroll
  for (u32 word = 0; word < kGroupWords; ++word) {
    group[word] = job.result == DType::F32 ? __float_as_uint(totals[word])
                                           : rounded(job.result, totals[2 * word]) |
                                                 rounded(job.result, totals[2 * word + 1]) << 16;
  }
  const u32 halvings = job.term != job.result;
  store(job.output + (start >> halvings), count >> halvings, group);
}

// Each receive has a ring of its own, and all have one length.
extern "C" __global__ void __launch_bounds__(kThreads)
    exchange_and_sum(const __grid_constant__ Job job) {
  __shared__ Block block;
  run_rounds(job, block, [&](Cursor& cursor) {
    const u64 offset = block.moves[kMostTransfers].offset;
    const bool is_behind = Cursor::sends() ? job.overwrites_sends && cursor.offset <= offset
                                           : threadIdx.x < 2 * kMostTransfers &&
                                                 block.moves[threadIdx.x].frame_bytes == 0;
    const bool is_ready = !__syncthreads_or(Cursor::exists(job, threadIdx.x) && is_behind);
    if (is_ready) {
      sum_tile(job, block, cursor, offset);
    }
    return is_ready;
  });
}

struct OwnTerms {
  const u8* data;
  u64 count;
};

struct HostSums {
  const u8* terms;
  u64 stride;
  u8* output;
  u64 step;  // from one sum's terms and output to the next one's
  u32 sums;
  u32 place;
  u32 ranks;
  DType term;
  DType result;
  OwnTerms own[kMostTransfers];
};

// Adds up the terms of one host's ranks. Each sum has equally many blocks.
extern "C" __global__ void sum_in_host(const __grid_constant__ HostSums job) {
  const u32 sum = blockIdx.x % job.sums;
  const OwnTerms own = job.own[sum];
  const u8* terms = job.terms + sum * job.step;
  u8* output = job.output + sum * job.step;
  for (u64 index = blockIdx.x / job.sums * kThreads + threadIdx.x; index < own.count;
       index += gridDim.x / job.sums * kThreads) {
    float total = job.ranks > 0 ? -0.0f : 0.0f;
    for (u32 rank = 0; rank < job.ranks; ++rank) {
      const u8* term = rank == job.place ? own.data : terms + rank * job.stride;
      total += job.term == DType::F32
                   ? reinterpret_cast<const float*>(term)[index]
                   : widened(job.term, reinterpret_cast<const u16*>(term)[index]);
    }
    if (job.result == DType::F32) {
      reinterpret_cast<float*>(output)[index] = total;
    } else {
      reinterpret_cast<u16*>(output)[index] = rounded(job.result, total);
    }
  }
}
