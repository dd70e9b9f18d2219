// A block moves a tensor one tile at a time, and each tile travels as a frame: a header, then the
// tile as it is or coded, then padding. A coded tile is a byte for each group with the length of
// its record, padded to whole words, and then the records. It follows lossless.cuh.
//
// All threads of a block call these functions together.

constexpr u32 kThreads = 512;
constexpr u32 kWarp = 32;
constexpr u32 kTileBytes = kThreads * kGroupBytes;
// Whole cache lines spare the host reading what the GPU is about to overwrite.
constexpr u32 kFrameAlignment = 128;

// What both ends know of a transfer, if they made the same call.
struct Stamp {
  u64 call[3];
  u64 bytes;
  long long tag;
};

struct alignas(16) Header {
  Stamp stamp;
  u32 payload;
  u32 format;
};

constexpr u32 kHeaderBytes = sizeof(Header);

__device__ constexpr u32 frame_bytes(u32 payload) {
  return (kHeaderBytes + payload + kFrameAlignment - 1) / kFrameAlignment * kFrameAlignment;
}

constexpr u32 kLongestFrame = frame_bytes(kTileBytes);

// One frame, in shared memory.
struct Frame {
  union {
    Header header;
    uint4 vectors[(kLongestFrame + kMostRecordBytes) / 16];
    u32 words[(kLongestFrame + kMostRecordBytes) / 4];
    u8 bytes[kLongestFrame + kMostRecordBytes];
  };
  u32 warp_totals[kThreads / kWarp];
};

// How much of a tile of `length` bytes is this thread's.
__device__ u32 own_bytes(u32 length) {
  return min(length - min(length, threadIdx.x * kGroupBytes), kGroupBytes);
}

__device__ u32 table_bytes(u32 length) {
  return (length + 4 * kGroupBytes - 1) / (4 * kGroupBytes) * 4;
}

// Reads `count` bytes at any address, and fills the group up with zeros.
__device__ void load(const u8* from, u32 count, Group& group) {
#pragma unroll
  for (u32 at = 0; at < kGroupBytes; at += 16) {
    uint4 vector = {};
    if (at + 16 <= count && reinterpret_cast<u64>(from) % 16 == 0) {
      vector = *reinterpret_cast<const uint4*>(from + at);
    } else if (at < count) {
      u32 words[4] = {};
#pragma unroll
      for (u32 i = 0; i < 16; ++i) {
        words[i / 4] |= at + i < count ? static_cast<u32>(from[at + i]) << i % 4 * 8 : 0;
      }
      vector = {words[0], words[1], words[2], words[3]};
    }
    group[at / 4] = vector.x;
    group[at / 4 + 1] = vector.y;
    group[at / 4 + 2] = vector.z;
    group[at / 4 + 3] = vector.w;
  }
}

__device__ uint4 vector_at(const Group& group, u32 at) {
  return {group[at / 4], group[at / 4 + 1], group[at / 4 + 2], group[at / 4 + 3]};
}

__device__ void store(u8* to, u32 count, const Group& group) {
#pragma unroll
  for (u32 at = 0; at < kGroupBytes; at += 16) {
    if (at + 16 <= count && reinterpret_cast<u64>(to) % 16 == 0) {
      *reinterpret_cast<uint4*>(to + at) = vector_at(group, at);
    } else if (at < count) {
#pragma unroll
      for (u32 i = at; i < at + 16; ++i) {
        if (i < count) {
          to[i] = group[i / 4] >> i % 4 * 8;
        }
      }
    }
  }
}

// The sum of `value` over the threads before this one, and in `total` over all.
__device__ u32 prefix_sum(Frame& frame, u32 value, u32& total) {
  u32 sum = value;
#pragma unroll
  for (u32 distance = 1; distance < kWarp; distance *= 2) {
    const u32 other = __shfl_up_sync(0xffffffff, sum, distance);
    sum += threadIdx.x % kWarp >= distance ? other : 0;
  }
  if (threadIdx.x % kWarp == kWarp - 1) {
    frame.warp_totals[threadIdx.x / kWarp] = sum;
  }
  __syncthreads();
  total = 0;
#pragma unroll
  for (u32 warp = 0; warp < kThreads / kWarp; ++warp) {
    sum += warp < threadIdx.x / kWarp ? frame.warp_totals[warp] : 0;
    total += frame.warp_totals[warp];
  }
  return sum - value;
}

// Codes the tile if that shrinks it, and gives the length of the payload.
template <u32 kBits>
__device__ u32 compress(Frame& frame, Group& group, u32 length, Format format) {
  for (u32 index = threadIdx.x; index < frame_bytes(length) / 16; index += kThreads) {
    frame.vectors[index] = {};
  }
  Code<kBits> code(format);
  const u32 record = code.fit(group), table = table_bytes(length);
  u32 records;
  const u32 start = kHeaderBytes + table + prefix_sum(frame, record, records);
  if (table + records >= length) {
    return length;
  }
  if (record > 0) {
    frame.bytes[kHeaderBytes + threadIdx.x] = record;
    BitWriter writer(frame.words, start);
    if (record < kGroupBytes) {
      forget_derived(group);
      code.write(group, writer);
    } else {
#pragma unroll
      for (u32 word = 0; word < kGroupWords; ++word) {
        writer.put(group[word], 32);
      }
    }
    writer.finish();
  }
  return table + records;
}

// Makes the frame for a tile of `length` bytes.
__device__ void pack(Frame& frame, const u8* tile, u32 length, Format format, const Stamp& stamp) {
  Group group;
  load(tile + threadIdx.x * kGroupBytes, own_bytes(length), group);
  __syncthreads();
  const u32 payload = format == Format::Plain ? length
                      : format == Format::F32 ? compress<32>(frame, group, length, format)
                                              : compress<16>(frame, group, length, format);
  if (payload == length) {
    format = Format::Plain;
#pragma unroll
    for (u32 at = 0; at < kGroupBytes; at += 16) {
      frame.vectors[(kHeaderBytes + threadIdx.x * kGroupBytes + at) / 16] = vector_at(group, at);
    }
  }
  if (threadIdx.x == 0) {
    frame.header = {stamp, payload, static_cast<u32>(format)};
  }
  __syncthreads();
}

// Whether a header from a peer can be that of a tile of `length` bytes.
__device__ bool is_sound(const Header& header, u32 length) {
  if (header.format == static_cast<u32>(Format::Plain)) {
    return header.payload == length;
  }
  return header.format <= static_cast<u32>(Format::F32) && header.payload < length &&
         header.payload >= table_bytes(length);
}

// Gives each thread its group of a frame whose header is sound. False if the payload is not.
__device__ bool unpack(Frame& frame, u32 length, Group& group) {
  const Format format = static_cast<Format>(frame.header.format);
  if (format == Format::Plain) {
    load(&frame.bytes[kHeaderBytes + threadIdx.x * kGroupBytes], kGroupBytes, group);
    return true;
  }
  const u32 record = own_bytes(length) > 0 ? frame.bytes[kHeaderBytes + threadIdx.x] : 0;
  const u32 table = table_bytes(length);
  u32 records;
  const u32 start = 8 * (kHeaderBytes + table + prefix_sum(frame, record, records));
  if (table + records != frame.header.payload) {
    return false;
  }
#pragma unroll
  for (u32 word = 0; word < kGroupWords; ++word) {
    group[word] = record == kGroupBytes ? peek(frame.words, start + 32 * word) : 0;
  }
  u32 end = start + 8 * min(record, kGroupBytes);
  if (record > 0 && record < kGroupBytes) {
    end = format == Format::F32 ? Code<32>(format).read(frame.words, start, group)
                                : Code<16>(format).read(frame.words, start, group);
  }
  return !__syncthreads_or((end - start + 7) / 8 != record);
}
