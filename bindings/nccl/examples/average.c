/* Averages an array over all ranks, in host memory.
 *
 *     cc average.c $(pkg-config --cflags --libs ringfold) -o average
 *     ringfold run -n 4 -- ./average
 */
#include <ringfold.h>
#include <stdio.h>
#include <stdlib.h>

static void check(ncclResult_t result) {
  if (result == ncclSuccess) return;
  fprintf(stderr, "%s\n", ncclGetLastError(NULL));
  exit(1);
}

int main(void) {
  ncclComm_t comm;
  int rank, size;
  check(ringfoldCommInitFromEnv(&comm, NULL));
  check(ncclCommUserRank(comm, &rank));
  check(ncclCommCount(comm, &size));

  float values[3] = {(float)rank, 10.0f * (float)rank, 7};
  check(ncclAllReduce(values, values, 3, ncclFloat, ncclAvg, comm, NULL));
  if (rank == 0) printf("the means over %d ranks: %g %g %g\n", size, values[0], values[1], values[2]);

  check(ncclCommDestroy(comm));
}
