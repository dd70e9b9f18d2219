// What the library does beside the real NCCL, with no GPU in sight. The argument is NCCL's path.

#include <dlfcn.h>

#include "check.h"

int main(int count, char** arguments) {
  int version = 0, real_version = 1;
  OK(ncclGetVersion(&version));
  void* real = dlopen(arguments[1], RTLD_NOW | RTLD_NOLOAD);
  CHECK(real && dlsym(real, "ncclGetVersion") != ncclGetVersion);
  OK(((typeof(&ncclGetVersion))dlsym(real, "ncclGetVersion"))(&real_version));
  CHECK(version == real_version);
  CHECK(!strcmp(ncclGetErrorString(ncclSuccess), "no error"));
  CHECK(strstr(ncclGetErrorString(ncclInvalidUsage), "invalid usage"));
  CHECK(strstr(ncclGetErrorString(1000), "unknown"));

  ncclUniqueId id, other, blank = {0};
  ncclComm_t comm = (ncclComm_t)&id;
  OK(ncclGetUniqueId(&id));
  OK(ncclGetUniqueId(&other));
  CHECK(memcmp(&id, &other, sizeof id));
  FAILS(ncclGetUniqueId(NULL), ncclInvalidArgument, "null");
  FAILS(ncclCommInitRank(NULL, 1, id, 0), ncclInvalidArgument, "null");
  FAILS(ncclCommInitRank(&comm, 2, id, 2), ncclInvalidArgument, "no rank 2 among 2");
  CHECK(comm == NULL);
  FAILS(ncclCommInitRank(&comm, 0, id, 0), ncclInvalidArgument, "no rank 0 among 0");
  FAILS(ncclCommInitRank(&comm, 2, blank, 0), ncclInvalidArgument, "not come from ncclGetUniqueId");
  ncclConfig_t unset = {0};
  FAILS(ncclCommInitRankConfig(&comm, 1, id, 0, &unset), ncclInvalidArgument, "INITIALIZER");
  FAILS(ncclCommInitRank(&comm, 2, id, 0), ncclUnhandledCudaError, "rsccl: ");

  OK(((typeof(&ncclGetUniqueId))dlsym(real, "ncclGetUniqueId"))(&other));
  FAILS(ncclCommInitRank(&comm, 2, other, 1), ncclInvalidUsage, "runs the real NCCL");

  setenv("RSCCL_NCCL_TIMEOUT", "soon", 1);
  FAILS(ncclCommInitRank(&comm, 1, id, 0), ncclInvalidArgument, "RSCCL_NCCL_TIMEOUT=soon");
  setenv("NCCL_COMM_ID", "127.0.0.1:1", 1);
  FAILS(ncclGetUniqueId(&id), ncclInvalidUsage, "NCCL_COMM_ID");

  OK(ncclCommDestroy(NULL));
  OK(ncclCommAbort(NULL));
  FAILS(ncclCommCount(NULL, &count), ncclInvalidArgument, "null");
  FAILS(ncclGroupEnd(), ncclInvalidUsage, "no group");
  OK(ncclGroupStart());
  OK(ncclGroupStart());
  FAILS(ncclSend(&id, 1, ncclInt8, 0, NULL, NULL), ncclInvalidArgument, "null");
  OK(ncclGroupEnd());
  FAILS(ncclGroupEnd(), ncclInvalidArgument, "null");
  OK(ncclGroupStart());
  OK(ncclGroupEnd());

  // Only the real NCCL can judge what is not this library's.
  static long stranger[1 << 20];
  FAILS(ncclCommCount((ncclComm_t)stranger, &count), ncclInvalidArgument, "corrupted");
  return 0;
}
