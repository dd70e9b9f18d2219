// What both C programs check with.

#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(truth)                                                                             \
  do {                                                                                           \
    if (!(truth)) {                                                                              \
      printf("line %d: not %s; the last error: %s\n", __LINE__, #truth, ncclGetLastError(NULL)); \
      exit(1);                                                                                   \
    }                                                                                            \
  } while (0)

#define OK(call) CHECK((call) == ncclSuccess)
#define FAILS(call, code, words) CHECK((call) == (code) && strstr(ncclGetLastError(NULL), words))
