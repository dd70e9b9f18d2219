// Runs a CUDA source on the host. It comes ahead of the source, and stands in for ptx.cuh.
//
// Each thread is a coroutine, and each access to memory goes to the stand-in, which checks it.

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <memory>
#include <random>
#include <utility>
#include <vector>

#define __device__
#define __global__
#define __grid_constant__
#define __noinline__
#define __launch_bounds__(...)
#define asm(...)

namespace emulator {

// Reads or writes `bytes` at a device address.
using Access = void (*)(void* view, const void* addr, void* data, size_t bytes, bool writes);

// Threads that wait for each other, and trade a value each.
struct Meeting {
  unsigned size = 32, arrived = 0, number = 0;
  std::vector<unsigned> values[2];
};

struct Block {
  Meeting all, warps[32];
  unsigned late_warp, delay;  // it sits out so many advances after the first barrier
  alignas(16) unsigned char shared[16384];

  bool is_delaying() const { return all.number > 0 && delay > 0; }
};

struct Thread {
  unsigned block, index;
  ucontext_t context;
  std::unique_ptr<char[]> stack;
  const Meeting* waits_at = nullptr;
  unsigned waits_for = 0;
  bool has_polled = false, is_done = false;
};

struct Grid {
  std::function<void()> kernel;
  std::vector<Block> blocks;
  std::vector<Thread> threads;
  unsigned width;
  ucontext_t scheduler;
  bool was_cut = false;
};

struct Index {
  unsigned x;
};

// One grid runs at a time.
Grid* grid;
Thread* thread;
Access access;
void* view;
bool has_progressed;
std::minstd_rand random;

void pause() { swapcontext(&thread->context, &grid->scheduler); }

const unsigned* meet(Meeting& meeting, unsigned value) {
  std::vector<unsigned>& values = meeting.values[meeting.number % 2];
  values.resize(meeting.size);
  values[thread->index % meeting.size] = value;
  thread->waits_at = &meeting, thread->waits_for = meeting.number + 1;
  if (++meeting.arrived == meeting.size) {
    meeting.arrived = 0, ++meeting.number;
  }
  pause();
  return values.data();
}

const unsigned* meet_warp(unsigned value) {
  return meet(grid->blocks[thread->block].warps[thread->index / 32], value);
}

unsigned those_with(const unsigned* values, unsigned value) {
  unsigned bits = 0;
  for (unsigned at = 0; at < 32; ++at) {
    bits |= (values[at] == value) << at;
  }
  return bits;
}

// A GPU faults on an address that is not aligned, as the stand-in does on zero.
template <typename Word>
Word touch(const Word* addr, Word word, bool writes) {
  const bool is_aligned = reinterpret_cast<size_t>(addr) % sizeof(Word) == 0;
  access(view, is_aligned ? addr : nullptr, &word, sizeof(Word), writes);
  return word;
}

template <typename Argument>
Grid* start(void (*kernel)(Argument), const void* bytes, unsigned blocks, unsigned width) {
  Argument argument;
  std::memcpy(&argument, bytes, sizeof argument);
  auto* made = new Grid{[=] { kernel(argument); }, std::vector<Block>(blocks),
                        std::vector<Thread>(blocks * width), width};
  for (Block& block : made->blocks) {
    block.all.size = width;
    block.late_warp = random() % (width / 32), block.delay = random() % 4 == 0 ? random() % 100 : 0;
    std::memset(block.shared, 0xa5, sizeof block.shared);
  }
  for (unsigned at = 0; at < blocks * width; ++at) {
    constexpr size_t kStackBytes = 256 << 10;
    Thread& it = made->threads[at];
    it.block = at / width, it.index = at % width;
    it.stack.reset(new char[kStackBytes]);
    getcontext(&it.context);
    it.context.uc_stack = {it.stack.get(), 0, kStackBytes};
    it.context.uc_link = &made->scheduler;
    makecontext(&it.context, [] { grid->kernel(), thread->is_done = has_progressed = true; }, 0);
  }
  return made;
}

template <typename Argument>
constexpr size_t argument_bytes(void (*)(Argument)) {
  return sizeof(Argument);
}

// Runs until all threads wait, or is cut short at random so that other grids see this one half
// done. Gives 0 if nothing has changed, 1 if something has, and 2 at the end.
extern "C" int advance(Grid* running, Access given, void* given_view) {
  grid = running, access = given, view = given_view, has_progressed = false;
  // A poll that was cut in two may end on old values, so it takes another to show a deadlock.
  const bool was_cut = std::exchange(grid->was_cut, false);
  auto& threads = grid->threads;
  for (Thread& it : threads) {
    it.has_polled = false;
  }
  for (bool has_run = true; has_run;) {
    has_run = false;
    for (size_t step = 0, first = random(); step < threads.size(); ++step) {
      thread = &threads[(first + step) % threads.size()];
      const bool is_held = thread->waits_at && thread->waits_at->number < thread->waits_for;
      const Block& block = grid->blocks[thread->block];
      const bool is_late = block.is_delaying() && thread->index / 32 == block.late_warp;
      if (!thread->is_done && !thread->has_polled && !is_held && !is_late) {
        has_run = true;
        swapcontext(&grid->scheduler, &thread->context);
        if (has_progressed && random() % 64 == 0) {
          grid->was_cut = true;
          return 1;
        }
      }
    }
  }
  if (std::all_of(threads.begin(), threads.end(), [](const Thread& it) { return it.is_done; })) {
    delete grid;
    return 2;
  }
  for (Block& block : grid->blocks) {
    if (block.is_delaying()) {
      --block.delay, has_progressed = true;
    }
  }
  return has_progressed || was_cut;
}

}  // namespace emulator

#define ENTRY(name)                                                                   \
  extern "C" const size_t name##_bytes = emulator::argument_bytes(name);              \
  extern "C" void* name##_start(const void* bytes, unsigned blocks, unsigned width) { \
    return emulator::start(name, bytes, blocks, width);                               \
  }

#define threadIdx (emulator::Index{emulator::thread->index})
#define blockIdx (emulator::Index{emulator::thread->block})
#define blockDim (emulator::Index{emulator::grid->width})
#define gridDim (emulator::Index{static_cast<unsigned>(emulator::grid->blocks.size())})

using std::isnan, std::max, std::min, std::signbit;

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(16) Packet {
  unsigned long long low, high;
};

#define __float_as_uint(value) __builtin_bit_cast(unsigned, value)
#define __uint_as_float(bits) __builtin_bit_cast(float, bits)
#define __int_as_float(bits) __builtin_bit_cast(float, bits)
#define __ffs __builtin_ffs

bool all_agree(bool vote) {
  auto& all = emulator::grid->blocks[emulator::thread->block].all;
  const unsigned* votes = emulator::meet(all, vote);
  return std::count(votes, votes + all.size, 0u) == 0;
}
unsigned ballot(bool vote) { return emulator::those_with(emulator::meet_warp(vote), 1); }
unsigned threads_with(unsigned value) {
  return emulator::those_with(emulator::meet_warp(value), value);
}
unsigned atomicSub(unsigned* from, unsigned amount) { return (*from -= amount) + amount; }
unsigned count_down(unsigned* count) { return emulator::has_progressed = true, --*count; }
unsigned load_in_block(const unsigned* count) { return *count; }
void sync_warp() { emulator::meet_warp(0); }
unsigned shuffle(unsigned value, unsigned from) { return emulator::meet_warp(value)[from]; }

constexpr unsigned kPollsBetweenLooks = 1;
void between_polls() { emulator::thread->has_polled = true, emulator::pause(); }
void fence() {}

template <typename Word>
Word load_plain(const Word* from) {
  return emulator::touch(from, Word{}, false);
}

template <typename Word>
void store_plain(Word* to, Word word) {
  emulator::touch(to, word, true);
  emulator::has_progressed = true;
}

// A wait may raise the same alarm again and again.
template <typename Word>
void store_relaxed(Word* to, Word word) {
  if (load_plain(to) != word) {
    store_plain(to, word);
  }
}

#define load_acquire load_plain
#define load_relaxed load_plain
#define load_once load_plain
#define load_packet load_plain
#define store_release store_plain
#define store_once store_plain
void store_packet(Packet* to, Packet packet) { store_plain(to, packet); }

template <typename T>
T& of_block() {
  static_assert(sizeof(T) <= sizeof(emulator::Block::shared));
  return *reinterpret_cast<T*>(emulator::grid->blocks[emulator::thread->block].shared);
}
