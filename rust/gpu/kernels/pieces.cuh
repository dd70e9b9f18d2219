// Moves or reduces a piece of a chunk, with one warp. It follows arithmetic.cuh and ports.cuh.

// The loads that a thread has in flight at once.
constexpr u32 kDepth = 8;
constexpr u32 kReduceDepth = kDepth / kRanks;

// A piece has two to the power of this many bytes.
constexpr u32 kPackedShift = 8;
__device__ u32 piece_shift(const Transfer& transfer) {
  constexpr u32 kReduceShift = kReduceDepth == 4 ? 11 : kReduceDepth == 2 ? 10 : 9;
  static_assert(1 << kReduceShift == kWarp * 16 * kReduceDepth && 1 << 12 == kWarp * 16 * kDepth);
  return transfer.is_packed ? kPackedShift : transfer.reduces ? kReduceShift : 12;
}

// The pointers are those of the chunk, and null where it has no such end.
struct Piece {
  const Transfer& transfer;
  const Chunk* chunks;
  const u8* input;
  u8* output;
  u8* target;
  u32 start, end;

  // `offset` is the chunk's in its transfer.
  __device__ Piece(const Transfer& transfer, const Chunk* chunks, u64 offset, u32 start, u32 end)
      : transfer(transfer),
        chunks(chunks),
        input(transfer.input ? transfer.input + offset : nullptr),
        output(transfer.output ? transfer.output + offset : nullptr),
        target(transfer.target == kNone ? nullptr : chunks[transfer.target].slot),
        start(start),
        end(end) {}
};

template <typename Word>
__device__ Word* word_at(const u8* bytes, u32 at) {
  return reinterpret_cast<Word*>(const_cast<u8*>(bytes) + at);
}

template <typename Word>
__device__ void write(const Piece& piece, u32 at, u32 row, Word word) {
  if (piece.target) {
    store_plain(word_at<Word>(piece.target, at) + row * kWarp, word);
  }
  if (piece.output) {
    store_once(word_at<Word>(piece.output, at) + row * kWarp, word);
  }
}

template <typename Word, u32 kRows = kDepth>
__device__ void copy(const Piece& piece) {
  constexpr u32 kRow = kWarp * sizeof(Word);
  const u8* source = piece.input ? nullptr : piece.chunks[piece.transfer.source].slot;
#pragma unroll 1
  for (u32 at = piece.start + threadIdx.x % kWarp * sizeof(Word); at < piece.end;
       at += kRows * kRow) {
    Word words[kRows] = {};
    const auto read = [&](const u8* from, auto load) {
#pragma unroll
      for (u32 row = 0; row < kRows; ++row) {
        if (at + row * kRow < piece.end) {
          words[row] = load(word_at<Word>(from, at) + row * kWarp);
        }
      }
    };
    if (source) {
      read(source, [](const Word* from) { return load_relaxed(from); });
    } else {
      read(piece.input, [](const Word* from) { return load_once(from); });
    }
#pragma unroll
    for (u32 row = 0; row < kRows; ++row) {
      if (at + row * kRow < piece.end) {
        write(piece, at, row, words[row]);
      }
    }
  }
}

// Combines the ranks' words in rank order, and rounds once.
template <typename Word>
__device__ Word fold(ReduceOp reduce, const Word (&words)[kRanks]) {
  constexpr u32 kWidth = sizeof(Word) / sizeof(Stored);
  union Elements {
    Word word;
    Stored values[kWidth];
  };
  Wide totals[kWidth];
  const auto accumulate = [&](auto combine_two) {
#pragma unroll
    for (u32 rank = 0; rank < kRanks; ++rank) {
      const Elements elements{words[rank]};
#pragma unroll
      for (u32 at = 0; at < kWidth; ++at) {
        const Wide value = static_cast<Wide>(elements.values[at]);
        totals[at] = rank == 0 ? value : combine_two(totals[at], value);
      }
    }
  };
  if (reduce == ReduceOp::Sum || reduce == ReduceOp::Avg) {
    accumulate([](Wide a, Wide b) { return a + b; });
  } else {
    accumulate([&](Wide a, Wide b) { return combine(reduce, a, b); });
  }
  if (reduce == ReduceOp::Avg) {
#pragma unroll
    for (u32 at = 0; at < kWidth; ++at) {
      totals[at] /= static_cast<Wide>(kRanks);
    }
  }
  Elements result;
#pragma unroll
  for (u32 at = 0; at < kWidth; ++at) {
    result.values[at] = Stored(totals[at]);
  }
  return result.word;
}

template <typename Word, u32 kRows>
__device__ void reduce(const Piece& piece, u32 own_rank) {
  constexpr u32 kRow = kWarp * sizeof(Word);
  const Chunk* sources = piece.chunks + piece.transfer.source;
#pragma unroll 1
  for (u32 at = piece.start + threadIdx.x % kWarp * sizeof(Word); at < piece.end;
       at += kRows * kRow) {
    Word words[kRows][kRanks] = {};
#pragma unroll
    for (u32 row = 0; row < kRows; ++row) {
#pragma unroll
      for (u32 rank = 0; rank < kRanks; ++rank) {
        if (at + row * kRow < piece.end) {
          const u8* source = rank == own_rank ? piece.input : sources[rank].slot;
          words[row][rank] = load_relaxed(word_at<Word>(source, at) + row * kWarp);
        }
      }
    }
#pragma unroll
    for (u32 row = 0; row < kRows; ++row) {
      if (at + row * kRow < piece.end) {
        write(piece, at, row, fold(piece.transfer.reduce, words[row]));
      }
    }
  }
}

// Up to eight bytes of a tensor, at any address.
__device__ u64 load_payload(const u8* from, u32 bytes) {
  if (bytes >= 8 && reinterpret_cast<u64>(from) % 8 == 0) {
    return load_plain(word_at<u64>(from, 0));
  }
  u64 payload = 0;
#pragma unroll
  for (u32 at = 0; at < 8; ++at) {
    payload |= at < bytes ? static_cast<u64>(load_plain(from + at)) << 8 * at : 0;
  }
  return payload;
}

__device__ void store_payload(u8* to, u32 bytes, u64 payload) {
  if (bytes >= 8 && reinterpret_cast<u64>(to) % 8 == 0) {
    return store_plain(word_at<u64>(to, 0), payload);
  }
#pragma unroll 1
  for (u32 at = 0; at < bytes && at < 8; ++at) {
    store_plain(to + at, static_cast<u8>(payload >> 8 * at));
  }
}

// Where this thread's packet lies in a piece's chunk.
__device__ u32 packet_start(u32 piece_start) { return piece_start + threadIdx.x % kWarp * 8; }

// A packet needs no fence, but may come after its chunk's flag. `payload` is the input's, and
// `wait` polls a look at the packets. Says whether to go on.
template <typename Wait>
__device__ bool move_packet(const Piece& piece, u32 own_rank, u64 payload, Wait wait) {
  const Transfer& transfer = piece.transfer;
  const u32 at = packet_start(piece.start);
  const auto packet_of = [&](const Chunk& chunk) { return word_at<Packet>(chunk.slot, 2 * at); };
  bool has_come = true;
  if (transfer.reduces) {
    const Chunk* sources = piece.chunks + transfer.source;
    u64 words[kRanks] = {};
    has_come = wait([&] {
      Packet packets[kRanks];
      bool are_there = true;
#pragma unroll
      for (u32 rank = 0; rank < kRanks; ++rank) {
        packets[rank] = rank == own_rank ? pack(payload, sources[rank].packet_flag)
                                         : load_packet(packet_of(sources[rank]));
      }
#pragma unroll
      for (u32 rank = 0; rank < kRanks; ++rank) {
        are_there &= has_flag(packets[rank], sources[rank].packet_flag);
        words[rank] = unpack(packets[rank]);
      }
      return are_there;
    });
    payload = fold(transfer.reduce, words);
  } else if (transfer.source != kNone) {
    const Chunk& source = piece.chunks[transfer.source];
    has_come = wait([&] {
      const Packet packet = load_packet(packet_of(source));
      payload = unpack(packet);
      return has_flag(packet, source.packet_flag);
    });
  }
  if (has_come && at < piece.end && piece.target) {
    const Chunk& target = piece.chunks[transfer.target];
    store_packet(packet_of(target), pack(payload, target.packet_flag));
  }
  if (has_come && at < piece.end && piece.output) {
    store_payload(piece.output + at, piece.end - at, payload);
  }
  return has_come;
}

template <u32 kBytes>
struct WordOf {
  using Type = u16;
};
template <>
struct WordOf<4> {
  using Type = u32;
};
template <>
struct WordOf<8> {
  using Type = u64;
};

// Takes the widest words that the tensors' addresses and the piece's length allow.
__device__ bool move(const Piece& piece, const Queues& queues) {
  const u32 unaligned =
      reinterpret_cast<u64>(piece.input) | reinterpret_cast<u64>(piece.output) | piece.end;
  if (piece.transfer.is_packed) {
    const u32 at = packet_start(piece.start);
    return at >= piece.end ||
           move_packet(piece, queues.rank,
                       piece.input ? load_payload(piece.input + at, piece.end - at) : 0,
                       [&](auto has_packets) { return await(queues.watch, has_packets); });
  } else if (piece.transfer.reduces && unaligned % 16 == 0) {
    reduce<uint4, kReduceDepth>(piece, queues.rank);
  } else if (piece.transfer.reduces) {
    reduce<WordOf<sizeof(Stored)>::Type, kReduceDepth>(piece, queues.rank);
  } else if (unaligned % 16 == 0) {
    copy<uint4>(piece);
  } else if (unaligned % 4 == 0) {
    copy<u32>(piece);
  } else if (unaligned % 2 == 0) {
    copy<u16>(piece);
  } else {
    copy<u8>(piece);
  }
  return true;
}
