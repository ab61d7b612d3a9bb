/* An MPI behind the few NCCL calls that `ringfold bench --against` makes, so that both libraries go through one
 * loop in one run. It serves f32 sums on MPI_COMM_WORLD. `benches/compare.py` builds and runs it. */
#include <limits.h>
#include <mpi.h>
#include <stddef.h>

enum { DONE = 0, FAILED = 2, UNSUPPORTED = 4, FLOAT32 = 7, SUM = 0 };
typedef struct { char bytes[128]; } Id;
static int rank;

#define WORLD MPI_COMM_WORLD
#define CALL(call) (type != FLOAT32 || count > INT_MAX ? UNSUPPORTED : (call) == MPI_SUCCESS ? DONE : FAILED)
#define REDUCE(call) (op != SUM ? UNSUPPORTED : CALL(call))

int ncclGetVersion(int *version) { return *version = 0; }
int ncclGetUniqueId(Id *id) { return id->bytes[0] = 0; }
const char *ncclGetErrorString(int code) { return code == UNSUPPORTED ? "only f32 sums are served" : "MPI failed"; }
int ncclCommDestroy(void *comm) { return MPI_Finalize() == MPI_SUCCESS ? DONE : FAILED; }

int ncclCommInitRank(void **comm, int size, Id id, int expected) {
  *comm = &rank;
  return MPI_Init(NULL, NULL) || MPI_Comm_rank(WORLD, &rank) || rank != expected ? FAILED : DONE;
}

int ncclAllReduce(float *in, float *out, size_t count, int type, int op, void *comm, void *stream) {
  return REDUCE(MPI_Allreduce(in == out ? MPI_IN_PLACE : in, out, count, MPI_FLOAT, MPI_SUM, WORLD));
}

int ncclReduce(float *in, float *out, size_t count, int type, int op, int root, void *comm, void *stream) {
  void *from = in == out && rank == root ? MPI_IN_PLACE : in;
  return REDUCE(MPI_Reduce(from, rank == root ? out : NULL, count, MPI_FLOAT, MPI_SUM, root, WORLD));
}

int ncclAllGather(float *in, float *out, size_t count, int type, void *comm, void *stream) {
  void *from = in == out + rank * count ? MPI_IN_PLACE : in;
  return CALL(MPI_Allgather(from, count, MPI_FLOAT, out, count, MPI_FLOAT, WORLD));
}

int ncclAlltoAll(float *in, float *out, size_t count, int type, void *comm, void *stream) {
  return CALL(MPI_Alltoall(in, count, MPI_FLOAT, out, count, MPI_FLOAT, WORLD));
}

/* MPI has only one form of each of the last two: broadcast in place, and reduce-scatter out of place (in place, it
 * leaves the result at the front). The other forms take an extra copy, and `compare.py` does not count them. */
static int move(float *to, const float *from, size_t count) {
  return __builtin_memmove(to, from, count * sizeof *to), MPI_SUCCESS;
}

int ncclBroadcast(float *in, float *out, size_t count, int type, int root, void *comm, void *stream) {
  if (rank == root && in != out) move(out, in, count);
  return CALL(MPI_Bcast(out, count, MPI_FLOAT, root, WORLD));
}

int ncclReduceScatter(float *in, float *out, size_t count, int type, int op, void *comm, void *stream) {
  if (out != in + rank * count) return REDUCE(MPI_Reduce_scatter_block(in, out, count, MPI_FLOAT, MPI_SUM, WORLD));
  return REDUCE(MPI_Reduce_scatter_block(MPI_IN_PLACE, in, count, MPI_FLOAT, MPI_SUM, WORLD) || move(out, in, count));
}
