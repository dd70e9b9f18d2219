// Stands in for both the CUDA driver and the real NCCL. It moves no data, and notes what it is
// asked. The test adds the driver's other functions, which only succeed.

#include <nccl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char notes[4096];
static __thread int device;
static __thread void* context;
static atomic_long handles = 0x1000;

atomic_int stand_in_is_stuck;
atomic_int stand_in_aborts;

static int note(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  pthread_mutex_lock(&lock);
  const size_t used = strlen(notes);
  vsnprintf(notes + used, sizeof notes - used, format, arguments);
  pthread_mutex_unlock(&lock);
  va_end(arguments);
  return 0;
}

// What has been noted since the last time.
const char* stand_in_notes(void) {
  static char taken[sizeof notes];
  pthread_mutex_lock(&lock);
  strcpy(taken, notes);
  notes[0] = 0;
  pthread_mutex_unlock(&lock);
  return taken;
}

void stand_in_set_device(int ordinal) { context = (void*)(1L + (device = ordinal)); }

int cuDeviceGet(int* out, int ordinal) { return *out = ordinal, ordinal < 4 ? 0 : 101; }
int cuDevicePrimaryCtxRetain(long* out, int ordinal) { return *out = 1 + ordinal, 0; }
int cuCtxGetCurrent(void** out) { return *out = context, 0; }
int cuCtxGetDevice(int* out) { return *out = device, 0; }
int cuDeviceGetUuid_v2(int* out, int ordinal) { return out[0] = getpid(), out[1] = ordinal, 0; }
int cuGetErrorString(int code, const char** out) { return *out = "the stand-in failed", 0; }
int cuStreamCreateWithPriority(long* out) { return *out = ++handles, 0; }
int cuEventCreate(long* out) { return *out = ++handles, 0; }
int cuEventQuery(void) { return stand_in_is_stuck ? 600 : 0; }
int cuMemHostAlloc(void** out, size_t bytes) { return *out = calloc(bytes, 1), 0; }
int cuMemAllocAsync(long* out, size_t bytes) { return *out = 9000, note("allocate %zu; ", bytes); }
int cuMemFreeAsync(long at) { return note("free %ld; ", at); }
// The program's own streams have small numbers.
int cuStreamWaitEvent(long stream) { return stream < 100 ? note("%ld waits; ", stream) : 0; }

struct ncclComm {
  long magic;
  int size;
};

ncclResult_t ncclGetVersion(int* out) { return *out = 23203, 0; }
const char* ncclGetErrorString(ncclResult_t code) { return "the stand-in failed"; }
const char* ncclGetLastError(ncclComm_t comm) { return "the stand-in's last error"; }
ncclResult_t ncclGetUniqueId(ncclUniqueId* out) { return memset(out, 0, sizeof *out), 0; }

ncclComm_t stand_in_communicator(int size) {
  ncclComm_t comm = calloc(1, sizeof *comm);
  comm->size = size;
  return comm;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* out, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  *out = stand_in_communicator(size);
  return config->maxCTAs > 0 ? note("at most %d blocks; ", config->maxCTAs) : 0;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* out) { return *out = comm->size, 0; }
ncclResult_t ncclCommDestroy(ncclComm_t comm) { return 0; }
ncclResult_t ncclCommAbort(ncclComm_t comm) { return ++stand_in_aborts, stand_in_is_stuck = 0; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* out) { return *out = 0; }
ncclResult_t ncclGroupStart(void) { return note("( "); }
ncclResult_t ncclGroupEnd(void) { return note(") "); }
ncclResult_t ncclMemAlloc(void** out, size_t bytes) { return ncclSystemError; }

ncclResult_t ncclCommRegister(ncclComm_t comm, void* at, size_t bytes, void** out) {
  return *out = at, note("register among %d; ", comm->size);
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* out, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
  *out = 77;
  return residence == ncclScalarDevice ? note("factor at %ld; ", scalar)
                                       : note("factor %#x; ", *(unsigned*)scalar);
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) { return 0; }

#define SIDES const void *from, void *to, size_t count, ncclDataType_t type
#define END ncclComm_t comm, cudaStream_t stream

ncclResult_t ncclAllReduce(SIDES, ncclRedOp_t op, END) {
  return note("all_reduce %ld>%ld %zu of %d by %d on %ld; ", from, to, count, type, op, stream);
}

ncclResult_t ncclReduce(SIDES, ncclRedOp_t op, int root, END) {
  return note("reduce %ld %zu by %d to %d; ", from, count, op, root);
}

ncclResult_t ncclReduceScatter(SIDES, ncclRedOp_t op, END) {
  return note("reduce_scatter %ld>%ld %zu; ", from, to, count);
}

ncclResult_t ncclBroadcast(SIDES, int root, END) {
  return note("broadcast >%ld %zu from %d; ", to, count, root);
}

ncclResult_t ncclAllGather(SIDES, END) { return note("all_gather %ld>%ld %zu; ", from, to, count); }

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, END) {
  return note("send %ld %zu to %d; ", from, count, peer);
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, END) {
  return note("recv %ld %zu from %d; ", to, count, peer);
}
