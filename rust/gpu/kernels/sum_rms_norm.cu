// An all-reduce and the norm behind it, in one kernel. It follows sum.cuh and rms_norm.cuh.
//
// There are `job.count` rows, and a block takes a tile of `job.depth`. There, each row is padded to
// whole groups. Two ranks each sum everything. More each sum a share, and pass it on.

struct Fused {
  Job job;
  Norm norm;
  u32 span;   // the vectors in a padded row
  u32 share;  // those of a tile that each rank sums
  // Two to the power of 31 over each, rounded up. That divides a tile's indices exactly.
  u32 span_inverse, share_inverse;

  __device__ u32 divide_by_span(u32 index) const { return __umulhi(2 * index, span_inverse); }
  __device__ u32 divide_by_share(u32 index) const { return __umulhi(2 * index, share_inverse); }
};

// Some rows, of which a thread holds `kDepth` vectors. `kIsAligned` promises whole, aligned ones,
// and so spares the code for any other.
template <u32 kDepth, bool kIsAligned>
struct Tile {
  const Fused& fused;
  u64 start;  // its first element
  // For each vector, its row here and its place in that row. A warp's share a row.
  u32 rows[kDepth], columns[kDepth];
  u32 row_count;

  __device__ Tile(const Fused& fused, u32 first_row, u32 row_count)
      : fused(fused), start(first_row * fused.norm.width), row_count(row_count) {
#pragma unroll
    for (u32 step = 0; step < kDepth; ++step) {
      rows[step] = fused.divide_by_span(index(step));
      columns[step] = index(step) - rows[step] * fused.span;
    }
  }

  __device__ static u32 index(u32 step) { return step * kThreads + threadIdx.x; }
  __device__ bool has(u32 step) const { return rows[step] < row_count; }
  __device__ u64 row(u32 step) const { return start + rows[step] * width(); }
  __device__ u32 width() const { return fused.norm.width; }

  __device__ uint4 read_row(const Float* row, u32 step) const {
    if (!kIsAligned) {
      return has(step) ? load<uint4>(row, columns[step], width()) : uint4{};
    }
    const bool exists = has(step) && columns[step] * Pack<uint4>::kWidth < width();
    return exists ? reinterpret_cast<const uint4*>(row)[columns[step]] : uint4{};
  }

  __device__ void read(const Float* tensor, uint4 (&into)[kDepth]) const {
#pragma unroll
    for (u32 step = 0; step < kDepth; ++step) {
      into[step] = read_row(tensor + row(step), step);
    }
  }

  __device__ void read_weights(uint4 (&into)[kDepth]) const {
#pragma unroll
    for (u32 step = 0; step < kDepth; ++step) {
      into[step] = read_row(fused.norm.weight, step);
    }
  }

  __device__ void write(Float* tensor, u32 step, uint4 vector) const {
    if (!kIsAligned) {
      store(tensor + row(step), columns[step], width(), vector);
    } else if (columns[step] * Pack<uint4>::kWidth < width()) {
      reinterpret_cast<uint4*>(tensor + row(step))[columns[step]] = vector;
    }
  }

  // Adds the residuals to `sums`, and notes their squares. A barrier must follow.
  __device__ void add_up(uint4 (&sums)[kDepth], const uint4 (&residuals)[kDepth],
                         float* squares) const {
#pragma unroll
    for (u32 step = 0; step < kDepth; ++step) {
      sums[step] = add(residuals[step], sums[step]);
      const float total = group_squares(sums[step]);
      if (threadIdx.x % kGroup == 0) {
        squares[index(step) / kGroup] = total;
      }
    }
  }

  __device__ void finish(const uint4 (&sums)[kDepth], const uint4 (&weights)[kDepth],
                         const float* squares) const {
    const u32 groups = fused.span / kGroup;
#pragma unroll
    for (u32 step = 0; step < kDepth; ++step) {
      if (has(step)) {
        const float scale = row_scale(fused.norm, squares + rows[step] * groups, groups);
        write(fused.norm.residual, step, sums[step]);
        write(fused.job.outputs[fused.job.rank], step, normalize(sums[step], scale, weights[step]));
      }
    }
  }
};

// Turns the thread's four words of a tile into their sums. Says whether the peers' packets came.
__device__ bool sum_row_packets(const Job& job, u32 epoch, u64 (&words)[4]) {
  const u32 flag = packet_flag(job, epoch), warp = threadIdx.x / kWarp;
  const auto packets = [&](u32 rank) { return Block::lane(job, rank).row_packets[epoch % 2]; };
  const auto result = [&](u32 rank, u32 word) {
    return packets(rank) + word * kThreads + threadIdx.x;
  };
  const auto owner = [&](u32 word) { return (warp + word) % kRanks; };
  const auto share = [&](u32 word, u32 sender) {
    const u32 group = sender * kShareGroups + word * (kShareGroups / 4) + warp / kRanks;
    return packets(owner(word)) + kRowPackets + group * kWarp + threadIdx.x % kWarp;
  };
  const auto is_mine = [&](u32 word) { return kRanks > 2 && owner(word) == job.rank; };
#pragma unroll
  for (u32 word = 0; word < 4; ++word) {
    if (!is_mine(word)) {
      store_packet(kRanks == 2 ? result(1 - job.rank, word) : share(word, job.rank),
                   pack(words[word], flag));
    }
  }
#pragma unroll 1
  for (u32 word = (job.rank + kRanks - warp % kRanks) % kRanks; kRanks > 2 && word < 4;
       word += kRanks) {
    u64 total = word < 2 ? (word == 0 ? words[0] : words[1]) : (word == 2 ? words[2] : words[3]);
    if (!sum_packets(job, flag, total, total, [&](u32 peer) { return share(word, peer); })) {
      return false;
    }
    // This rank's own comes back like any other.
#pragma unroll
    for (u32 peer = 0; peer < kRanks; ++peer) {
      store_packet(result(peer, word), pack(total, flag));
    }
  }
  Packet got[4];
  const bool have_come = await(job.watch, [&] {
    bool are_there = true;
#pragma unroll
    for (u32 word = 0; word < 4; ++word) {
      got[word] = load_packet(result(job.rank, word));
    }
#pragma unroll
    for (u32 word = 0; word < 4; ++word) {
      are_there &= has_flag(got[word], flag);
    }
    return are_there;
  });
#pragma unroll
  for (u32 word = 0; word < 4; ++word) {
    const u64 theirs = unpack(got[word]), mine = words[word];
    if (kRanks == 2) {
      words[word] = sum<u64>(job, [&](u32 peer) { return peer == job.rank ? mine : theirs; });
    } else {
      words[word] = theirs;
    }
  }
  return have_come;
}

// For few rows.
template <bool kIsAligned>
__device__ void by_packets(const Fused& fused) {
  __shared__ float squares[2 * kThreads / kGroup];
  const Job& job = fused.job;
  Lane& own = Block::lane(job, job.rank);
  const u32 epoch = own.row_epoch + 1, first = blockIdx.x * job.depth;
  const bool was_alive = own.is_dead == 0;
  const Tile<2, kIsAligned> tile(fused, first, min(job.depth, static_cast<u32>(job.count) - first));
  union {
    uint4 vectors[2];
    u64 words[4];
  } sums;
  uint4 residuals[2], weights[2];
  tile.read(job.inputs[job.rank], sums.vectors);
  tile.read(fused.norm.residual, residuals);
  if (kRanks <= 4) {
    tile.read_weights(weights);
  }
  const bool have_come = was_alive && sum_row_packets(job, epoch, sums.words);
  // More ranks' packets leave no registers for them until now.
  if (kRanks > 4) {
    tile.read_weights(weights);
  }
  tile.add_up(sums.vectors, residuals, squares);
  const bool is_alive = __syncthreads_and(have_come);
  if (is_alive) {
    tile.finish(sums.vectors, weights, squares);
  }
  if (threadIdx.x == 0) {
    own.row_epoch = epoch;
    own.is_dead = !is_alive;
  }
}

template <bool kIsAligned>
__device__ void by_staging(const Fused& fused) {
  constexpr u32 kDepth = 4;
  using Rows = Tile<kDepth, kIsAligned>;
  __shared__ float squares[kDepth * kThreads / kGroup];
  const Job& job = fused.job;
  const u32 all = job.count, at_once = fused.divide_by_span(kDepth * kThreads);
  Block block(job);
  for (u32 first = blockIdx.x * job.depth; first < all; first += gridDim.x * job.depth) {
    const u32 rows = min(job.depth, all - first);
    for (u32 row = 0; row < rows; row += at_once) {
      const Rows tile(fused, first + row, min(at_once, rows - row));
      uint4 inputs[kDepth];
      tile.read(job.inputs[job.rank], inputs);
#pragma unroll
      for (u32 step = 0; step < kDepth; ++step) {
        const u32 at = row * fused.span + tile.index(step), owner = fused.divide_by_share(at);
        if (tile.has(step)) {
          (kRanks == 2 ? block.filling(job.rank)[at]
                       : block.filling(owner)[at + (job.rank - owner) * fused.share]) =
              inputs[step];
        }
      }
    }
    if (!block.barrier()) {
      return;
    }
    if (kRanks > 2) {
      for (u32 at = threadIdx.x; at < fused.share; at += kThreads) {
        const uint4* shares = block.filled(job.rank) + at;
        block.filling(job.rank)[at] =
            sum<uint4>(job, [&](u32 peer) { return shares[peer * fused.share]; });
      }
      if (!block.barrier()) {
        return;
      }
    }
    for (u32 row = 0; row < rows; row += at_once) {
      const Rows tile(fused, first + row, min(at_once, rows - row));
      uint4 sums[kDepth] = {}, others[kDepth];
#pragma unroll
      for (u32 step = 0; step < kDepth; ++step) {
        const u32 at = row * fused.span + tile.index(step), owner = fused.divide_by_share(at);
        if (tile.has(step)) {
          sums[step] = kRanks == 2
                           ? sum<uint4>(job, [&](u32 peer) { return block.filled(peer)[at]; })
                           : block.filled(owner)[at - owner * fused.share];
        }
      }
      tile.read(fused.norm.residual, others);
      tile.add_up(sums, others, squares);
      tile.read_weights(others);
      __syncthreads();
      tile.finish(sums, others, squares);
      __syncthreads();
    }
  }
}

#define FUSED_KERNEL(name, body)                            \
  extern "C" __global__ void __launch_bounds__(kThreads, 2) \
      name(const __grid_constant__ Fused fused) {           \
    body(fused);                                            \
  }

// A rank whose tensors are not aligned meets one whose are.
FUSED_KERNEL(sum_rms_norm_packets, by_packets<true>)
FUSED_KERNEL(sum_rms_norm_packets_unaligned, by_packets<false>)
FUSED_KERNEL(sum_rms_norm, by_staging<true>)
FUSED_KERNEL(sum_rms_norm_unaligned, by_staging<false>)
