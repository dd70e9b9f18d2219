// One rank that times Open MPI on floats, as compare.py directs.

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

static int rank, size, part;
static float *whole, *other;

static void all_reduce(void) {
  MPI_Allreduce(MPI_IN_PLACE, whole, part * size, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static void all_gather(void) {
  MPI_Allgather(other, part, MPI_FLOAT, whole, part, MPI_FLOAT, MPI_COMM_WORLD);
}

static void reduce_scatter(void) {
  MPI_Reduce_scatter_block(whole, other, part, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static void broadcast(void) { MPI_Bcast(whole, part * size, MPI_FLOAT, 0, MPI_COMM_WORLD); }

static void all_to_all(void) {
  MPI_Alltoall(whole, part, MPI_FLOAT, other, part, MPI_FLOAT, MPI_COMM_WORLD);
}

static void send_recv(void) {
  int peer = rank ^ 1;
  for (int trip = 0; trip < 2 && peer < size; trip++) {
    if (trip == rank % 2) {
      MPI_Send(whole, part * size, MPI_FLOAT, peer, 0, MPI_COMM_WORLD);
    } else {
      MPI_Recv(other, part * size, MPI_FLOAT, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
  }
}

typedef void (*Operation)(void);

static Operation operation(const char* name) {
  static const struct {
    const char* name;
    Operation run;
  } known[] = {{"all_reduce", all_reduce},         {"all_gather", all_gather},
               {"reduce_scatter", reduce_scatter}, {"broadcast", broadcast},
               {"all_to_all", all_to_all},         {"send_recv", send_recv}};
  for (size_t i = 0; i < sizeof known / sizeof *known; i++) {
    if (strcmp(name, known[i].name) == 0) return known[i].run;
  }
  fprintf(stderr, "no operation is named %s\n", name);
  exit(1);
}

// Aligned like a torch tensor, and with its pages in place.
static float* zeros(size_t bytes) {
  void* memory;
  if (posix_memalign(&memory, 64, bytes) != 0) exit(1);
  explicit_bzero(memory, bytes);
  return memory;
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  snprintf(address.sun_path, sizeof address.sun_path, "%s", argv[argc - 1]);
  int connection = socket(AF_UNIX, SOCK_STREAM, 0);
  if (connect(connection, (struct sockaddr*)&address, sizeof address) != 0) {
    perror(address.sun_path);
    return 1;
  }

  FILE* commands = fdopen(connection, "r");
  char name[32];
  size_t bytes, held = 0;
  long calls;
  while (fscanf(commands, "%*s %31s %*s %*s %zu %ld", name, &bytes, &calls) == 3) {
    if (bytes != held) {
      free(whole);
      free(other);
      whole = zeros(bytes);
      other = zeros(bytes);
      held = bytes;
    }
    part = bytes / sizeof(float) / size;
    Operation run = operation(name);
    for (long i = 0; i < calls / 8 + 1; i++) run();
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (long i = 0; i < calls; i++) run();
    dprintf(connection, "%.9f\n", MPI_Wtime() - start);
  }
  return MPI_Finalize();
}
