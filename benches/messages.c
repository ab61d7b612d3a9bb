/* `messages.rs` and `examples/conjugate_gradient.rs`, statement for statement in MPI. `messages.py` builds and runs
 * it. With arguments it is the solver. */
#include <assert.h>
#include <math.h>
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
#define EACH(at, count) for (long at = 0; at < (count); at++)

enum { TASK = 1, STOP = 2 };
static int rank, size;

static int by_value(const void *a, const void *b) { return *(double *)a < *(double *)b ? -1 : 1; }

static void time_batches(const char *name, long count, void (*batch)(long count, long bytes), long bytes) {
  double times[8];
  EACH(at, 8) {
    MPI_Barrier(WORLD);
    double start = MPI_Wtime();
    batch(count, bytes);
    times[at] = (MPI_Wtime() - start) * 1e6 / count;
  }
  qsort(times + 1, 7, sizeof *times, by_value);
  if (rank == 0) printf("%s\t%.3f\n", name, times[4]);
}

static unsigned char *buffer;

static void ping_pong(long count, long bytes) {
  EACH(round, count) {
    if (rank == 0) MPI_Send(buffer, bytes, MPI_BYTE, 1, 0, WORLD);
    MPI_Recv(buffer, bytes, MPI_BYTE, 1 - rank, 0, WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) buffer[0]++, MPI_Send(buffer, bytes, MPI_BYTE, 0, 0, WORLD);
  }
}

static void started_exchange(long count, long unused) {
  EACH(round, count) {
    long theirs;
    MPI_Request requests[2];
    MPI_Irecv(&theirs, 1, MPI_LONG, 1 - rank, 0, WORLD, &requests[0]);
    MPI_Isend(&round, 1, MPI_LONG, 1 - rank, 0, WORLD, &requests[1]);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    assert(theirs == round);
  }
}

static void pending_receives(long count, long unused) {
  long *values = calloc(count, sizeof *values);
  MPI_Request *requests = calloc(count, sizeof *requests);
  if (rank == 0) EACH(tag, count) MPI_Irecv(&values[tag], 1, MPI_LONG, 1, tag, WORLD, &requests[tag]);
  MPI_Barrier(WORLD);
  if (rank == 1) for (long tag = count - 1; tag >= 0; tag--) MPI_Send(&tag, 1, MPI_LONG, 0, tag, WORLD);
  if (rank == 0) EACH(tag, count) MPI_Wait(&requests[tag], MPI_STATUS_IGNORE), assert(values[tag] == tag);
  free(values), free(requests);
}

static void task_farm(long tasks, long unused) {
  long numbers[32] = {0}, sum = 0, workers = size - 1;
  MPI_Status status;
  if (rank > 0) {
    while (MPI_Recv(numbers, 32, MPI_LONG, 0, MPI_ANY_TAG, WORLD, &status), status.MPI_TAG == TASK)
      MPI_Send(numbers, 1 + numbers[0] % 32, MPI_LONG, 0, TASK, WORLD);
    return;
  }
  EACH(task, workers) MPI_Send(&task, 1, MPI_LONG, 1 + task, TASK, WORLD);
  for (long task = workers; task < tasks + workers; task++) {
    MPI_Recv(numbers, 32, MPI_LONG, MPI_ANY_SOURCE, TASK, WORLD, &status);
    sum += numbers[0];
    MPI_Send(&task, 1, MPI_LONG, status.MPI_SOURCE, task < tasks ? TASK : STOP, WORLD);
  }
  assert(sum == tasks * (tasks - 1) / 2);
}

static void messages(void) {
  char name[64];
  if (size == 2) {
    long sizes[] = {8, 1 << 10, 16 << 10, 128 << 10, 1 << 20, 16 << 20};
    EACH(at, 6) {
      long count = fmax(20000000 / (sizes[at] + 10000), 4);
      buffer = calloc(sizes[at], 1);
      sprintf(name, "round trip, %ld B", sizes[at]);
      time_batches(name, count, ping_pong, sizes[at]);
      assert(buffer[0] == (unsigned char)(8 * count));
      free(buffer);
    }
    time_batches("started exchange, 8 B", 2000, started_exchange, 0);
    /* MPIs search a list, so 100,000 would take minutes. */
    time_batches("each of 1000 pending receives", 1000, pending_receives, 0);
  }
  sprintf(name, "task farm, %d ranks", size);
  time_batches(name, 4000, task_farm, 0);
}

static void laplacian(const double *restrict input, double *restrict output, long rows, long side) {
  EACH(row, rows) {
    const double *middle = input + (row + 1) * side;
    double *to = output + row * side;
    EACH(column, side) to[column] = 4 * middle[column] - middle[column - side] - middle[column + side];
    EACH(column, side - 1) to[column + 1] -= middle[column];
    EACH(column, side - 1) to[column] -= middle[column + 1];
  }
}

static double dot(const double *a, const double *b, long len) {
  double sum = 0;
  EACH(at, len) sum += a[at] * b[at];
  MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_DOUBLE, MPI_SUM, WORLD);
  return sum;
}

static void multiply(double *vector, double *product, long rows, long side, int overlaps) {
  int above = rank > 0 ? rank - 1 : MPI_PROC_NULL, below = rank + 1 < size ? rank + 1 : MPI_PROC_NULL;
  MPI_Request requests[4];
  MPI_Irecv(vector, side, MPI_DOUBLE, above, 0, WORLD, &requests[0]);
  MPI_Irecv(vector + (rows + 1) * side, side, MPI_DOUBLE, below, 0, WORLD, &requests[1]);
  MPI_Isend(vector + side, side, MPI_DOUBLE, above, 0, WORLD, &requests[2]);
  MPI_Isend(vector + rows * side, side, MPI_DOUBLE, below, 0, WORLD, &requests[3]);
  if (!overlaps) MPI_Waitall(4, requests, MPI_STATUSES_IGNORE);
  laplacian(vector + side, product + side, rows - 2, side);
  if (overlaps) MPI_Waitall(4, requests, MPI_STATUSES_IGNORE);
  laplacian(vector, product, 1, side);
  laplacian(vector + (rows - 1) * side, product + (rows - 1) * side, 1, side);
}

static long solve(const double *b, double *restrict x, long rows, long side, int overlaps) {
  long len = rows * side, iterations = 0;
  double *residual = malloc(8 * len), *product = calloc(len, 8), *halos = calloc(len + 2 * side, 8);
  double *direction = halos + side;
  memset(x, 0, 8 * len), memcpy(residual, b, 8 * len), memcpy(direction, b, 8 * len);
  for (double norm = dot(residual, residual, len), goal = norm * 1e-20; norm > goal; iterations++) {
    multiply(halos, product, rows, side, overlaps);
    double step = norm / dot(direction, product, len);
    EACH(at, len) x[at] += step * direction[at];
    EACH(at, len) residual[at] -= step * product[at];
    double next_norm = dot(residual, residual, len), ratio = next_norm / norm;
    EACH(at, len) direction[at] = residual[at] + ratio * direction[at];
    norm = next_norm;
  }
  free(residual), free(product), free(halos);
  return iterations;
}

static uint64_t mix(uint64_t bits) { return (bits ^ bits >> 31) * 0x9e3779b97f4a7c15; }

static void solver(long side, int overlaps) {
  long first = side * rank / size, rows = side * (rank + 1) / size - first, iterations = 0;
  double *known = calloc((rows + 2) * side, 8), *b = malloc(8 * rows * side), *x = malloc(8 * rows * side), times[9];
  EACH(row, rows + 2) EACH(column, side) if (first + row >= 1 && first + row <= side)
    known[row * side + column] = (float)(mix(mix(mix(first + row) ^ column)) >> 40) / (1 << 23) - 1;
  laplacian(known, b, rows, side);
  EACH(at, 9) {
    double start = MPI_Wtime();
    iterations = solve(b, x, rows, side, overlaps);
    times[at] = (MPI_Wtime() - start) * 1e6 / iterations;
  }
  qsort(times, 9, sizeof *times, by_value);
  EACH(at, rows * side) assert(fabs(x[at] - known[side + at]) < 1e-6);
  if (rank == 0) printf("%ld iterations, µs an iteration: %.2f\n", iterations, times[4]);
}

int main(int count, char **arguments) {
  MPI_Init(&count, &arguments);
  MPI_Comm_rank(WORLD, &rank), MPI_Comm_size(WORLD, &size);
  if (count > 1) solver(atol(arguments[1]), count < 3 || strcmp(arguments[2], "blocking"));
  else messages();
  return MPI_Finalize();
}
