// Ranks that use the library on stand_ins.c. The argument names a case. Buffers and streams are
// small numbers, which nothing follows.

#include <arpa/inet.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

const char* stand_in_notes(void);
void stand_in_set_device(int ordinal);
ncclComm_t stand_in_communicator(int size);
extern atomic_int stand_in_is_stuck, stand_in_aborts;

// Newer than the oldest header.
ncclResult_t ncclCommGetUniqueId(ncclComm_t, ncclUniqueId*);
ncclResult_t ncclCommGrow(ncclComm_t, int, const ncclUniqueId*, int, ncclComm_t*, ncclConfig_t*);
ncclResult_t ncclCommSuspend(ncclComm_t, int);
ncclResult_t ncclCommResume(ncclComm_t);
ncclResult_t ncclCommRevoke(ncclComm_t, int);
ncclResult_t memory_statistic(ncclComm_t, int, long*) __asm__("ncclCommMemStats");

#define AT(address) ((void*)(long)(address))
#define NOTED(...)                                       \
  do {                                                   \
    char expected[512];                                  \
    const char* noted = stand_in_notes();                \
    snprintf(expected, sizeof expected, "" __VA_ARGS__); \
    printf("noted: %s\n", noted);                        \
    CHECK(!strcmp(noted, expected));                     \
  } while (0)

static ncclUniqueId id, second_id;
static int rank, size;
static atomic_int* calls_made;  // by all ranks

static ncclComm_t join(void) {
  ncclComm_t comm;
  OK(ncclCommInitRank(&comm, size, id, rank));
  return comm;
}

static void check_place(ncclComm_t comm, int expected_rank, int expected_size) {
  int its_rank, its_size;
  OK(ncclCommUserRank(comm, &its_rank));
  OK(ncclCommCount(comm, &its_size));
  CHECK(its_rank == expected_rank && its_size == expected_size);
}

// Returns once all ranks have called it.
static void meet(ncclComm_t comm) {
  ncclComm_t none = comm;
  OK(ncclCommSplit(comm, NCCL_SPLIT_NOCOLOR, 0, &none, NULL));
  CHECK(none == NULL);
}

// A rank that goes astray waits for this, or the failure could end its peers' calls too soon.
static void await_the_others_calls(void) {
  while (*calls_made < size - 1) {
    usleep(1000);
  }
}

static ncclResult_t state_other_than(ncclResult_t old, ncclComm_t comm) {
  ncclResult_t state = old;
  for (; state == old; usleep(1000)) {
    OK(ncclCommGetAsyncError(comm, &state));
  }
  return state;
}

static void collectives(void) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  ncclComm_t comm;
  int device;
  config.maxCTAs = 7;
  stand_in_set_device(2 + rank);
  OK(ncclCommInitRankConfig(&comm, size, id, rank, &config));
  NOTED("at most 7 blocks; ");
  check_place(comm, rank, size);
  OK(ncclCommCuDevice(comm, &device));
  CHECK(device == 2 + rank);

  OK(ncclAllReduce(AT(1000), AT(2000), 5, ncclBfloat16, ncclMax, comm, AT(11)));
  NOTED("all_reduce 1000>2000 5 of 9 by 2 on 11; ");
  OK(ncclReduce(AT(1000), AT(rank * 2000), 5, ncclInt32, ncclProd, 1, comm, NULL));
  NOTED("reduce 1000 5 by 1 to 1; ");
  OK(ncclBroadcast(AT(rank * 1000), AT(2000), 5, ncclDouble, 1, comm, NULL));
  NOTED("broadcast >2000 40 from 1; ");
  OK(ncclAllGather(AT(1000 + rank * 20), AT(1000), 5, ncclFloat, comm, NULL));
  NOTED("all_gather %d>1000 20; ", 1000 + rank * 20);
  OK(ncclReduceScatter(AT(1000), AT(1000 + rank * 20), 5, ncclFloat, ncclSum, comm, NULL));
  NOTED("reduce_scatter 1000>%d 5; ", 1000 + rank * 20);
  // An output that overlaps its input gets a copy of it.
  OK(ncclAllReduce(AT(1000), AT(1004), 5, ncclFloat, ncclSum, comm, NULL));
  NOTED("allocate 20; all_reduce 9000>1004 5 of 7 by 0 on 0; free 9000; ");
  if (rank == 0) {
    OK(ncclAllReduce(NULL, NULL, 0, ncclFloat, ncclSum, comm, NULL));
  }

  ncclRedOp_t op;
  unsigned short one_and_a_half = 0x3e00;
  OK(ncclRedOpCreatePreMulSum(&op, &one_and_a_half, ncclHalf, ncclScalarHostImmediate, comm));
  one_and_a_half = 0;
  FAILS(ncclAllReduce(AT(8), AT(8), 1, ncclFloat, op, comm, NULL), ncclInvalidArgument, "float16");
  OK(ncclAllReduce(AT(8), AT(8), 1, ncclHalf, op, comm, NULL));
  NOTED("factor 0x3e00; all_reduce 8>8 1 of 6 by 77 on 0; ");
  OK(ncclRedOpDestroy(op, comm));
  FAILS(ncclRedOpDestroy(op, comm), ncclInvalidArgument, "no PreMulSum");

  FAILS(ncclBcast(AT(8), 1, 12, 0, comm, NULL), ncclInvalidArgument, "no type 12");
  FAILS(ncclBcast(AT(8), 1, ncclInt8, -1, comm, NULL), ncclInvalidArgument, "root is rank -1");
  FAILS(ncclSend(AT(8), 1, ncclInt8, 2, comm, NULL), ncclInvalidArgument, "peer is rank 2");
  FAILS(ncclRecv(NULL, 1, ncclInt8, 0, comm, NULL), ncclInvalidArgument, "buffer is null");
  FAILS(ncclAllGather(AT(8), AT(8), 1UL << 62, ncclInt8, comm, NULL), ncclInvalidArgument, "large");
  NOTED();

  meet(comm);
  OK(ncclCommFinalize(comm));
  OK(ncclCommDestroy(comm));
  FAILS(ncclCommDestroy(comm), ncclInvalidArgument, "destroyed");
  FAILS(ncclBcast(AT(8), 1, ncclInt8, 0, comm, NULL), ncclInvalidArgument, "destroyed");
}

static void groups(void) {
  ncclComm_t comm = join(), real = stand_in_communicator(5);
  OK(ncclGroupStart());
  OK(ncclGroupStart());
  OK(ncclBcast(AT(8), 1, ncclInt8, 0, comm, AT(11)));
  OK(ncclGroupEnd());
  OK(ncclBcast(AT(16), 2, ncclInt8, 1, comm, AT(12)));
  NOTED();
  OK(ncclGroupEnd());
  NOTED("11 waits; ( broadcast >8 1 from 0; broadcast >16 2 from 1; ) 12 waits; ");

  OK(ncclGroupStart());
  OK(ncclBcast(AT(8), 1, ncclInt8, 0, comm, NULL));
  FAILS(ncclBcast(AT(8), 1, ncclInt8, 9, comm, NULL), ncclInvalidArgument, "rank 9");
  FAILS(ncclGroupEnd(), ncclInvalidArgument, "rank 9");
  NOTED();

  OK(ncclGroupStart());
  OK(ncclSend(AT(8), 3, ncclHalf, 1 - rank, comm, NULL));
  OK(ncclRecv(AT(16), 3, ncclHalf, 1 - rank, comm, NULL));
  OK(ncclGroupEnd());
  NOTED("( send 8 6 to %d; recv 16 6 from %d; ) 0 waits; ", 1 - rank, 1 - rank);

  // The real NCCL's own communicator, in the same group.
  OK(ncclGroupStart());
  OK(ncclBcast(AT(8), 1, ncclInt8, 0, comm, NULL));
  OK(ncclSend(AT(16), 3, ncclHalf, 4, real, NULL));
  OK(ncclGroupEnd());
  NOTED("( send 16 3 to 4; ) broadcast >8 1 from 0; ");

  void* registration;
  OK(ncclCommRegister(real, AT(8), 1, &registration));
  OK(ncclCommRegister(comm, AT(8), 1, &registration));
  NOTED("register among 5; register among 2; ");
  FAILS(ncclMemAlloc(&registration, 1), ncclSystemError, "the stand-in's last error");
  ncclWindow_t window;
  FAILS(ncclCommWindowRegister(comm, AT(8), 1, &window, 0), ncclInvalidUsage, "too old");
  meet(comm);
}

static void one_thread_for_all(void) {
  ncclComm_t comms[3], halves[3];
  FAILS(ncclCommInitAll(comms, 2, (int[]){0, 9}), ncclUnhandledCudaError, "INVALID_DEVICE");
  OK(ncclCommInitAll(comms, 3, NULL));
  OK(ncclGroupStart());
  for (int each = 0; each < 3; ++each) {
    check_place(comms[each], each, 3);
    OK(ncclSend(AT(8), 1, ncclInt8, (each + 1) % 3, comms[each], NULL));
    OK(ncclRecv(AT(16), 1, ncclInt8, (each + 2) % 3, comms[each], NULL));
    OK(ncclCommSplit(comms[each], each % 2, 0, &halves[each], NULL));
  }
  OK(ncclGroupEnd());
  CHECK(strstr(stand_in_notes(), "recv 16 1 from 2; "));
  for (int each = 0; each < 3; ++each) {
    check_place(halves[each], each / 2, 2 - each % 2);
    OK(ncclCommDestroy(halves[each]));
    OK(ncclCommDestroy(comms[each]));
  }
}

static void split_shrink_and_grow(void) {
  ncclComm_t comm = join(), reversed, fewer = NULL, grown;
  OK(ncclCommSplit(comm, rank == 1 ? NCCL_SPLIT_NOCOLOR : 6, -rank, &reversed, NULL));
  if (rank == 1) {
    CHECK(reversed == NULL);
  } else {
    check_place(reversed, 1 - rank / 2, 2);
    OK(ncclCommShrink(comm, (int[]){1}, 1, &fewer, NULL, 0));
    check_place(fewer, rank / 2, 2);
  }
  OK(ncclCommGrow(fewer, 3, rank == 0 ? NULL : &second_id, rank == 1 ? 2 : -1, &grown, NULL));
  check_place(grown, (int[]){0, 2, 1}[rank], 3);
  meet(grown);
}

static void suspension(void) {
  ncclComm_t comm = join();
  long is_suspended;
  OK(ncclCommSuspend(comm, 1));
  CHECK(memory_statistic(comm, 1, &is_suspended) == ncclSuccess && is_suspended == 1);
  FAILS(ncclBcast(AT(8), 1, ncclInt8, 0, comm, NULL), ncclInvalidUsage, "suspended");
  void* registration = NULL;
  OK(ncclCommRegister(comm, AT(8), 1, &registration));
  NOTED("register among 2; ");
  OK(ncclCommResume(comm));
  CHECK(memory_statistic(comm, 1, &is_suspended) == ncclSuccess && is_suspended == 0);
  OK(ncclBcast(AT(8), 1, ncclInt8, 0, comm, NULL));
  NOTED("broadcast >8 1 from 0; ");
  meet(comm);
}

static void dead_rank(void) {
  ncclComm_t comm = join(), survivors;
  stand_in_is_stuck = 1;
  if (rank == 1) {
    await_the_others_calls();
    _exit(0);
  }
  OK(ncclAllReduce(AT(8), AT(8), 1, ncclFloat, ncclSum, comm, AT(11)));
  ++*calls_made;
  CHECK(state_other_than(ncclSuccess, comm) == ncclRemoteError);
  CHECK(strstr(ncclGetLastError(comm), "rank 1") && strstr(ncclGetLastError(NULL), "died"));
  FAILS(ncclBcast(AT(8), 1, ncclInt8, 0, comm, NULL), ncclRemoteError, "rank 1");
  // Longer than the backend takes to end a process whose GPU work is stuck.
  usleep(400000);
  CHECK(stand_in_aborts == 0);
  OK(ncclCommShrink(comm, (int[]){1}, 1, &survivors, NULL, NCCL_SHRINK_ABORT));
  OK(ncclCommAbort(comm));
  while (stand_in_aborts == 0) {
    usleep(1000);
  }
  check_place(survivors, rank / 2, 2);
  meet(survivors);
}

static void mismatched_rank(void) {
  ncclComm_t comm = join();
  if (rank == 2) {
    await_the_others_calls();
    const ncclResult_t result = ncclAllReduce(AT(8), AT(8), 5, ncclFloat, ncclSum, comm, NULL);
    CHECK(result == ncclSuccess || result == ncclInvalidUsage);
  } else {
    OK(ncclAllReduce(AT(8), AT(8), 4, ncclFloat, ncclSum, comm, NULL));
    ++*calls_made;
  }
  CHECK(state_other_than(ncclSuccess, comm) == ncclInvalidUsage);
  CHECK(strstr(ncclGetLastError(comm), "rank 2") && strstr(ncclGetLastError(comm), "all_reduce"));
  OK(ncclCommDestroy(comm));
}

// Neither an exit nor an abort with nothing pending is a failure.
static void quiet_ends(void) {
  ncclComm_t comm = join();
  ncclResult_t state;
  OK(ncclBcast(AT(8), 1, ncclInt8, 0, comm, AT(11)));
  meet(comm);
  if (rank == 1) {
    OK(ncclCommAbort(comm));
    while (stand_in_aborts == 0) {
      usleep(1000);
    }
  } else if (rank == 0) {
    usleep(500000);
    OK(ncclCommGetAsyncError(comm, &state));
    CHECK(state == ncclSuccess);
  }
}

static void* abort_soon(void* comm) {
  usleep(100000);
  OK(ncclCommAbort(comm));
  return NULL;
}

static void absent_rank(void) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  ncclComm_t comm, alone;
  config.blocking = 0;
  CHECK(ncclCommInitRankConfig(&comm, 2, id, 0, &config) == ncclInProgress);
  CHECK(ncclCommInitRankConfig(&alone, 1, second_id, 0, &config) == ncclInProgress);
  OK(state_other_than(ncclInProgress, alone));
  FAILS(ncclBcast(AT(8), 1, ncclInt8, 0, comm, NULL), ncclInvalidArgument, "still being made");
  OK(ncclCommAbort(comm));

  OK(ncclGetUniqueId(&id));
  OK(ncclGroupStart());
  OK(ncclCommInitRankConfig(&comm, 2, id, 0, &config));
  CHECK(ncclGroupEnd() == ncclInProgress);
  OK(ncclCommAbort(comm));

  pthread_t aborter;
  OK(ncclCommGetUniqueId(alone, &id));
  CHECK(!pthread_create(&aborter, NULL, abort_soon, alone));
  CHECK(ncclCommGrow(alone, 2, &id, -1, &comm, NULL) != ncclSuccess && comm == NULL);
  CHECK(!pthread_join(aborter, NULL));

  setenv("RSCCL_NCCL_TIMEOUT", "0.2", 1);
  OK(ncclGetUniqueId(&id));
  FAILS(ncclCommInitRank(&comm, 2, id, 0), 8, "rank 1 did not join");
  CHECK(comm == NULL);
}

static void revocation(void) {
  ncclComm_t comm;
  OK(ncclCommInitRankScalable(&comm, size, rank, 1, &id, NULL));
  OK(ncclCommRevoke(comm, 0));
  CHECK(ncclBcast(AT(8), 1, ncclInt8, 0, comm, NULL) != ncclSuccess);
  OK(ncclCommDestroy(comm));
}

static void different_sizes(void) {
  ncclComm_t comm;
  FAILS(ncclCommInitRank(&comm, 2 + rank, id, rank), ncclInvalidUsage, "3");
}

// Rank 2 does what the real NCCL does with an id: it tells the address in it where it is waiting.
static void real_peer(void) {
  if (rank < 2) {
    ncclComm_t comm;
    FAILS(ncclCommInitRank(&comm, 3, id, rank), ncclInvalidUsage,
          "rank 2 at 127.0.0.1 runs the real");
    return;
  }
  struct __attribute__((packed)) {
    char key[8];
    int kind, length, rank, size, root, roots;
    char waits_at[156];
  } hello = {.kind = 1, .length = 172, .rank = 2, .size = 3, .roots = 1};
  struct sockaddr_in own = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
  int listener = socket(AF_INET, SOCK_STREAM, 0), root = socket(AF_INET, SOCK_STREAM, 0);
  CHECK(!bind(listener, (void*)&own, sizeof own) && !listen(listener, 1));
  CHECK(!getsockname(listener, (void*)hello.waits_at, &(socklen_t){sizeof own}));
  memcpy(hello.key, &id, 8);
  CHECK(!connect(root, (void*)(id.internal + 8), sizeof own));
  CHECK(write(root, &hello, sizeof hello) == sizeof hello && !close(root));
  char answer[100];
  CHECK(recv(accept(listener, NULL, NULL), answer, sizeof answer, MSG_WAITALL) == 12);
  CHECK(!memcmp(answer, &hello, 12));
}

#define CASE(name, ranks) {#name, name, ranks}

static const struct {
  const char* name;
  void (*run)(void);
  int ranks;
} cases[] = {
    CASE(collectives, 2), CASE(groups, 2),          CASE(one_thread_for_all, 1),
    CASE(dead_rank, 3),   CASE(mismatched_rank, 3), CASE(split_shrink_and_grow, 3),
    CASE(quiet_ends, 3),  CASE(absent_rank, 1),     CASE(different_sizes, 2),
    CASE(real_peer, 3),   CASE(suspension, 2),      CASE(revocation, 1),
};

int main(int count, char** arguments) {
  int index = 0, status, failures = 0;
  while (strcmp(cases[index].name, arguments[1])) {
    CHECK(++index < sizeof cases / sizeof *cases);
  }
  OK(ncclGetUniqueId(&id));
  OK(ncclGetUniqueId(&second_id));
  calls_made =
      mmap(NULL, sizeof *calls_made, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  for (size = cases[index].ranks; rank < size; ++rank) {
    if (fork() == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      cases[index].run();
      return 0;
    }
  }
  while (failures == 0 && wait(&status) > 0) {
    failures += status != 0;
  }
  return failures;
}
