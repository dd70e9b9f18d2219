// Preloaded, it makes threads wake late as on a loaded machine, to bring out races.
// docs/testing.md says how to use it.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

static const char* prefix = "rsccl-";
static long percent = 30, longest_ms = 30;

__attribute__((constructor)) static void read_settings(void) {
  const char* value;
  if ((value = getenv("LATE_THREADS"))) prefix = strdup(value);
  if ((value = getenv("LATE_PERCENT"))) percent = atol(value);
  if ((value = getenv("LATE_MS"))) longest_ms = atol(value);
}

static long now_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000 + now.tv_nsec;
}

// Only a thread that has slept needs a core again, so a call that returned at once stays quick.
static long wake(long began, long result) {
  const long now = now_ns(), slept = now - began;
  const int error = errno;
  unsigned seed = now;
  char name[16] = "";
  if (slept > 100000 && rand_r(&seed) % 100 < percent && prctl(PR_GET_NAME, name) == 0 &&
      strncmp(name, prefix, strlen(prefix)) == 0) {
    usleep(rand_r(&seed) % (longest_ms * 1000 + 1));
  }
  errno = error;
  return result;
}

#define RETURN_LATE(name, ...)               \
  static __typeof__(name)* real;             \
  if (!real) real = dlsym(RTLD_NEXT, #name); \
  const long began = now_ns();               \
  return wake(began, real(__VA_ARGS__))

int epoll_wait(int descriptor, struct epoll_event* events, int most, int timeout) {
  RETURN_LATE(epoll_wait, descriptor, events, most, timeout);
}

int poll(struct pollfd* descriptors, nfds_t count, int timeout) {
  RETURN_LATE(poll, descriptors, count, timeout);
}

int ppoll(struct pollfd* descriptors, nfds_t count, const struct timespec* timeout,
          const sigset_t* mask) {
  RETURN_LATE(ppoll, descriptors, count, timeout, mask);
}

ssize_t read(int descriptor, void* bytes, size_t count) {
  RETURN_LATE(read, descriptor, bytes, count);
}

// Locks and condition variables wait in a futex, which has no function of its own.
long syscall(long number, ...) {
  long it[6];
  va_list arguments;
  va_start(arguments, number);
  for (int i = 0; i < 6; i++) it[i] = va_arg(arguments, long);
  va_end(arguments);
  RETURN_LATE(syscall, number, it[0], it[1], it[2], it[3], it[4], it[5]);
}
