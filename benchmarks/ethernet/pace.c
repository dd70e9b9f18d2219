// Holds all that a process sends to PACE_GBIT, whichever library sends it. A socket that is over
// the rate seems full. Load it with LD_PRELOAD.
#define _GNU_SOURCE
#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <time.h>

// The queue of a network card, in nanoseconds, and the most that one call adds to it.
enum { kQueue = 1000000, kLongest = 256 << 10 };
// Shorter messages count, but are never refused, since their senders may not expect that.
enum { kShortest = 4096 };

static double nanoseconds_a_byte;
// When all that was sent so far would have left.
static _Atomic long long drained;

__attribute__((constructor)) static void read_rate(void) {
  nanoseconds_a_byte = 8 / atof(getenv("PACE_GBIT"));
}

ssize_t send(int socket, const void* bytes, size_t length, int flags) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  const long long now = time.tv_sec * 1000000000LL + time.tv_nsec;
  long long before = drained;
  if (length >= kShortest && before > now + kQueue) {
    // Else a sender that polls its socket would spin, which it does not on a real link.
    nanosleep(&(struct timespec){.tv_nsec = 10000}, NULL);
    errno = EAGAIN;
    return -1;
  }
  const ssize_t sent = sendto(socket, bytes, length < kLongest ? length : kLongest, flags, NULL, 0);
  const long long cost = sent > 0 ? sent * nanoseconds_a_byte : 0;
  while (!atomic_compare_exchange_weak(&drained, &before, (before > now ? before : now) + cost)) {
  }
  return sent;
}
