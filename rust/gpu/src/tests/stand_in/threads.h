// Lets CUDA source run on the CPU. A block is a thread, and its threads take turns between
// barriers.
#include <setjmp.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <memory>
#include <utility>
#include <vector>

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)
#define __shared__ static thread_local

using std::isnan;
using std::min;

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

static thread_local struct {
  unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;

struct Fiber {
  jmp_buf place;
  bool has_started = false, has_ended = false;
  unsigned barriers = 0;
};

// What the threads have brought to the last two barriers.
static thread_local unsigned offers[2][1024], any_offer[2];
static thread_local Fiber* fiber;
static thread_local jmp_buf scheduler;

static const unsigned* meet(unsigned offer) {
  const unsigned side = fiber->barriers++ % 2;
  offers[side][threadIdx.x] = offer;
  any_offer[side] |= offer;
  if (!_setjmp(fiber->place)) {
    _longjmp(scheduler, 1);
  }
  return offers[side];
}

static void __syncthreads() { meet(0); }

// Kernels that wait for the host do so in a loop around this.
static bool __syncthreads_or(bool vote) {
  if (threadIdx.x == 0) {
    usleep(1);
  }
  return any_offer[meet(vote) == offers[1]];
}

// All warps must call it together.
static unsigned __shfl_up_sync(unsigned, unsigned value, unsigned distance) {
  return meet(value)[threadIdx.x - (threadIdx.x % 32 >= distance ? distance : 0)];
}

// These stand for ptx.cuh.
static void fence() { std::atomic_thread_fence(std::memory_order_acq_rel); }
#define load_acquire(from) __atomic_load_n(from, __ATOMIC_ACQUIRE)
#define load_relaxed(from) (*(from))
#define store_release(to, value) __atomic_store_n(to, value, __ATOMIC_RELEASE)
#define store_relaxed store_release

static unsigned atomicOr(unsigned* to, unsigned bits) { return std::exchange(*to, *to | bits); }
static void __nanosleep(unsigned) {}
static int __ffs(unsigned bits) { return __builtin_ffs(bits); }
static float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
static unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }

static unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (static_cast<unsigned long long>(high) << 32 | low) >> shift % 32;
}

static thread_local void (*body)(const void*);
static thread_local const void* body_argument;

static void resume(char* stack, size_t bytes) {
  if (_setjmp(scheduler)) {
    return;
  }
  if (std::exchange(fiber->has_started, true)) {
    _longjmp(fiber->place, 1);
  }
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stack, .ss_size = bytes};
  const auto run = [] {
    body(body_argument);
    fiber->has_ended = true;
    _longjmp(scheduler, 1);
  };
  makecontext(&context, +run, 0);
  setcontext(&context);
}

// False if some threads ended while others waited at a barrier.
extern "C" bool run_block(void (*kernel)(const void*), const void* argument, unsigned block,
                          unsigned blocks, unsigned threads) {
  constexpr size_t kStack = 16 << 10;
  const std::unique_ptr<char[]> stacks(new char[threads * kStack]);
  std::vector<Fiber> fibers(threads);
  body = kernel, body_argument = argument;
  blockIdx.x = block, gridDim.x = blocks, blockDim.x = threads;
  for (unsigned barrier = 0;; ++barrier) {
    unsigned ended = 0;
    any_offer[barrier % 2] = 0;
    for (unsigned turn = 0; turn < threads; ++turn) {
      // The order changes, so that a missing barrier shows.
      threadIdx.x = barrier % 3 == 1 ? threads - 1 - turn : turn;
      fiber = &fibers[threadIdx.x];
      resume(&stacks[threadIdx.x * kStack], kStack);
      ended += fiber->has_ended;
    }
    if (ended > 0) {
      return ended == threads;
    }
  }
}

#define EXPORT(kernel, Argument) \
  extern "C" void run_##kernel(const void* it) { kernel(*static_cast<const Argument*>(it)); }
