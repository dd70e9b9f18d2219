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
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(name)*)dlsym(RTLD_NEXT, #name))

static const char* prefix = "rsccl-";
static long percent = 30, longest_ms = 30;
static __typeof__(epoll_wait)* real_epoll_wait;
static __typeof__(poll)* real_poll;
static __typeof__(read)* real_read;
static __typeof__(syscall)* real_syscall;

__attribute__((constructor)) static void set_up(void) {
  const char* value;
  if ((value = getenv("LATE_THREADS"))) prefix = strdup(value);
  if ((value = getenv("LATE_PERCENT"))) percent = atol(value);
  if ((value = getenv("LATE_MS"))) longest_ms = atol(value);
  real_epoll_wait = REAL(epoll_wait);
  real_poll = REAL(poll);
  real_read = REAL(read);
  real_syscall = REAL(syscall);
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
    usleep(rand_r(&seed) % (longest_ms * 1000));
  }
  errno = error;
  return result;
}

int epoll_wait(int descriptor, struct epoll_event* events, int most, int timeout) {
  const long began = now_ns();
  return wake(began, real_epoll_wait(descriptor, events, most, timeout));
}

int poll(struct pollfd* descriptors, nfds_t count, int timeout) {
  const long began = now_ns();
  return wake(began, real_poll(descriptors, count, timeout));
}

ssize_t read(int descriptor, void* bytes, size_t count) {
  if (!real_read) set_up();
  const long began = now_ns();
  return wake(began, real_read(descriptor, bytes, count));
}

long syscall(long number, ...) {
  if (!real_syscall) set_up();
  long it[6];
  va_list arguments;
  va_start(arguments, number);
  for (int i = 0; i < 6; i++) it[i] = va_arg(arguments, long);
  va_end(arguments);
  const long began = now_ns();
  const long result = real_syscall(number, it[0], it[1], it[2], it[3], it[4], it[5]);
  return number == SYS_futex ? wake(began, result) : result;
}
