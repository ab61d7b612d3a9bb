/* The two collectives that LightGBM takes from outside (LGBM_NetworkInitWithFunctions), on Ringfold.
 * train.py loads this as a shared library:
 *
 *     cc -O2 -shared -fPIC adapter.c $(pkg-config --cflags --libs ringfold) -o adapter.so
 */
#include <ringfold.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* LightGBM's reducer adds `bytes` bytes of `input` to `output`, in records of `record_size` bytes. */
typedef void (*lightgbm_reducer)(const char *input, char *output, int record_size, int32_t bytes);

static ncclComm_t comm;
static size_t *counts;

/* LightGBM's collectives have no way to return an error. */
static void check(ncclResult_t result) {
  if (result == ncclSuccess) return;
  fprintf(stderr, "%s\n", ncclGetLastError(NULL));
  exit(1);
}

void adapter_join(int *rank, int *size) {
  check(ringfoldCommInitFromEnv(&comm, NULL));
  check(ncclCommUserRank(comm, rank));
  check(ncclCommCount(comm, size));
  counts = calloc((size_t)*size, sizeof *counts);
  if (!counts) abort();
}

void adapter_leave(void) {
  check(ncclCommDestroy(comm));
  free(counts);
}

/* LightGBM's blocks lie end to end in rank order, as Ringfold's parts do. Their lengths are in bytes. */
static const size_t *to_counts(const int32_t *starts, const int32_t *lengths, int blocks) {
  int32_t end = 0;
  for (int rank = 0; rank < blocks; rank++) {
    if (lengths[rank] > 0 && starts[rank] != end) {
      fprintf(stderr, "LightGBM's blocks do not lie end to end\n");
      exit(1);
    }
    counts[rank] = (size_t)lengths[rank];
    end += lengths[rank];
  }
  return counts;
}

struct reducer {
  lightgbm_reducer function;
  int record_size;
};

static void reduce_records(void *left, const void *right, size_t count, void *context) {
  const struct reducer *reducer = context;
  reducer->function(right, left, reducer->record_size, (int32_t)count * reducer->record_size);
}

/* The last parameter is a reference in LightGBM's C++. */
void adapter_reduce_scatter(char *input, int32_t input_size, int record_size, const int32_t *starts,
                            const int32_t *lengths, int blocks, char *output, int32_t output_size,
                            const lightgbm_reducer *function) {
  (void)input_size, (void)output_size;
  struct reducer reducer = {*function, record_size};
  ncclRedOp_t op;
  check(ringfoldRedOpCreateRecord(&op, reduce_records, &reducer, (size_t)record_size, 1, comm));
  check(ringfoldReduceScatterv(input, output, to_counts(starts, lengths, blocks), ncclChar, op, comm, NULL));
  check(ncclRedOpDestroy(op, comm));
}

void adapter_all_gather(char *input, int32_t input_size, const int32_t *starts, const int32_t *lengths,
                        int blocks, char *output, int32_t output_size) {
  (void)input_size, (void)output_size;
  int rank;
  check(ncclCommUserRank(comm, &rank));
  /* LightGBM may pass the start of the output as the input, so this rank's block is moved into place. */
  char *own = memmove(output + starts[rank], input, (size_t)lengths[rank]);
  check(ringfoldAllGatherv(own, output, to_counts(starts, lengths, blocks), ncclChar, comm, NULL));
}
