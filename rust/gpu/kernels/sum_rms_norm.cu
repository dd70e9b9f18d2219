// An all-reduce and the norm behind it, in one kernel. It follows sum.cuh and rms_norm.cuh.
//
// A block takes whole rows, a tile of `job.depth` at a time. There, each row is padded to whole
// groups. Two ranks each sum everything. More each sum a share, and pass it on.

struct Fused {
  Job job;
  Norm norm;
};

// Some rows, of which a thread holds `kDepth` vectors.
template <u32 kDepth>
struct Tile {
  const Fused& fused;
  u64 first_row;
  u32 span, vectors;

  __device__ Tile(const Fused& fused, u64 first_row, u32 rows)
      : fused(fused),
        first_row(first_row),
        span(fused.norm.groups() * kGroup),
        vectors(rows * span) {}

  __device__ static u32 index(u32 step) { return step * kThreads + threadIdx.x; }

  template <typename T>
  __device__ T* row(T* tensor, u32 at) const {
    return tensor + (first_row + at / span) * fused.norm.width;
  }

  __device__ uint4 read(const Float* tensor, u32 at) const {
    return at < vectors ? load<uint4>(row(tensor, at), at % span, fused.norm.width) : uint4{};
  }

  __device__ void write(Float* tensor, u32 at, uint4 vector) const {
    store(row(tensor, at), at % span, fused.norm.width, vector);
  }

  __device__ void read_all(const Float* tensor, uint4 (&into)[kDepth]) const {
#pragma unroll
    for (u32 step = 0; step < kDepth; ++step) {
      into[step] = read(tensor, index(step));
    }
  }

  // Writes both results. `sums` is used up.
  __device__ void finish(uint4 (&sums)[kDepth], const uint4 (&residuals)[kDepth]) const {
    __shared__ float squares[kDepth * kThreads / kGroup];
    const Norm& norm = fused.norm;
    uint4 weights[kDepth] = {};
#pragma unroll
    for (u32 step = 0; step < kDepth; ++step) {
      if (index(step) < vectors) {
        sums[step] = add(residuals[step], sums[step]);
        weights[step] = load<uint4>(norm.weight, index(step) % span, norm.width);
        write(norm.residual, index(step), sums[step]);
        squares[index(step) / kGroup] = group_squares(sums[step]);
      }
    }
    __syncthreads();
#pragma unroll
    for (u32 step = 0; step < kDepth; ++step) {
      if (index(step) < vectors) {
        const u32 groups = span / kGroup;
        const float scale = row_scale(norm, squares + index(step) / span * groups, groups);
        write(fused.job.outputs[fused.job.rank], index(step),
              normalize(sums[step], scale, weights[step]));
      }
    }
    __syncthreads();
  }
};

#define FOR_EACH_TILE_OF_ROWS(first, rows)                        \
  for (u32 all = job.count, first = blockIdx.x * job.depth, rows; \
       first < all && (rows = min(job.depth, all - first)); first += gridDim.x * job.depth)

#define FUSED_KERNEL(name)                                  \
  extern "C" __global__ void __launch_bounds__(kThreads, 2) \
      name(const __grid_constant__ Fused fused)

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
#pragma unroll
  for (u32 word = 0; word < 4; ++word) {
    if (is_mine(word)) {
      if (!sum_packets(job, flag, words[word], words[word],
                       [&](u32 peer) { return share(word, peer); })) {
        return false;
      }
#pragma unroll
      for (u32 peer = 0; peer < kRanks; ++peer) {
        if (peer != job.rank) {
          store_packet(result(peer, word), pack(words[word], flag));
        }
      }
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
      are_there &= is_mine(word) || has_flag(got[word], flag);
    }
    return are_there;
  });
#pragma unroll
  for (u32 word = 0; word < 4; ++word) {
    const u64 theirs = unpack(got[word]), mine = words[word];
    if (kRanks == 2) {
      words[word] = sum<u64>(job, [&](u32 peer) { return peer == job.rank ? mine : theirs; });
    } else if (!is_mine(word)) {
      words[word] = theirs;
    }
  }
  return have_come;
}

// For few rows. `job.count` is their number.
FUSED_KERNEL(sum_rms_norm_packets) {
  const Job& job = fused.job;
  Lane& own = Block::lane(job, job.rank);
  u32 epoch = own.row_epoch;
  bool is_alive = own.is_dead == 0;
  FOR_EACH_TILE_OF_ROWS(first, rows) {
    const Tile<2> tile(fused, first, rows);
    union {
      uint4 vectors[2];
      u64 words[4];
    } sums;
    uint4 residuals[2];
    tile.read_all(job.inputs[job.rank], sums.vectors);
    tile.read_all(fused.norm.residual, residuals);
    is_alive = __syncthreads_and(is_alive && sum_row_packets(job, ++epoch, sums.words));
    if (!is_alive) {
      break;
    }
    tile.finish(sums.vectors, residuals);
  }
  if (threadIdx.x == 0) {
    own.row_epoch = epoch;
    own.is_dead = !is_alive;
  }
}

FUSED_KERNEL(sum_rms_norm) {
  constexpr u32 kDepth = 4;
  const Job& job = fused.job;
  Block block(job);
  FOR_EACH_TILE_OF_ROWS(first, rows) {
    const Tile<kDepth> whole(fused, first, rows);
    const u32 share = (whole.vectors + kRanks - 1) / kRanks;
    for (u32 start = threadIdx.x; start < whole.vectors; start += kDepth * kThreads) {
      uint4 inputs[kDepth];
#pragma unroll
      for (u32 step = 0; step < kDepth; ++step) {
        inputs[step] = whole.read(job.inputs[job.rank], start + step * kThreads);
      }
#pragma unroll
      for (u32 step = 0; step < kDepth; ++step) {
        const u32 at = start + step * kThreads;
        if (at < whole.vectors) {
          (kRanks == 2 ? block.filling(job.rank)[at]
                       : block.filling(at / share)[job.rank * share + at % share]) = inputs[step];
        }
      }
    }
    if (!block.barrier()) {
      return;
    }
    if (kRanks > 2) {
      for (u32 at = threadIdx.x; at < share; at += kThreads) {
        const uint4* shares = block.filled(job.rank) + at;
        block.filling(job.rank)[at] =
            sum<uint4>(job, [&](u32 peer) { return shares[peer * share]; });
      }
      if (!block.barrier()) {
        return;
      }
    }
    const u32 rows_at_once = kDepth * kThreads / whole.span;
    for (u32 row = 0; row < rows; row += rows_at_once) {
      const Tile<kDepth> tile(fused, first + row, min(rows_at_once, rows - row));
      uint4 sums[kDepth] = {}, residuals[kDepth];
      tile.read_all(fused.norm.residual, residuals);
#pragma unroll
      for (u32 step = 0; step < kDepth; ++step) {
        const u32 at = row * tile.span + tile.index(step);
        if (tile.index(step) < tile.vectors) {
          sums[step] = kRanks == 2
                           ? sum<uint4>(job, [&](u32 peer) { return block.filled(peer)[at]; })
                           : block.filled(at / share)[at % share];
        }
      }
      tile.finish(sums, residuals);
    }
  }
}
