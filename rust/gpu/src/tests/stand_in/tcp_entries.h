// What tests call of kernels/tcp.cu, which comes before this.

struct Trial {
  u8* frame;  // with room for the longest
  u8* tile;
  u32 length;
  u32 format;
  bool* is_accepted;
};

void pack_tile(const Trial& trial) {
  __shared__ Frame frame;
  pack(frame, trial.tile, trial.length, static_cast<Format>(trial.format), {});
  if (threadIdx.x == 0) {
    std::copy_n(frame.bytes, frame_bytes(frame.header.payload), trial.frame);
  }
}

void unpack_tile(const Trial& trial) {
  __shared__ Frame frame;
  if (threadIdx.x == 0) {
    std::copy_n(trial.frame, kLongestFrame, frame.bytes);
  }
  __syncthreads();
  Group group;
  *trial.is_accepted = is_sound(frame.header, trial.length) && unpack(frame, trial.length, group);
  if (*trial.is_accepted) {
    store(trial.tile + threadIdx.x * kGroupBytes, own_bytes(trial.length), group);
  }
}

EXPORT(pack_tile, Trial)
EXPORT(unpack_tile, Trial)
EXPORT(exchange, Job)
EXPORT(exchange_and_sum, Job)
EXPORT(sum_in_host, HostSums)
