/* Calls on host memory, and what wrong ones return. */
#include "harness.h"

enum { N = 40001 };

static int *input(int rank) {
  int *data = malloc(RANKS * N * sizeof *data);
  EACH(i, RANKS * N) data[i] = term(rank, i);
  return data;
}

static void collectives(ncclComm_t comm, int me) {
  int *in = input(me), *out = input(9), device;
  CHECK(has_place(comm, me, RANKS) && !ncclCommCuDevice(comm, &device) && device == -1);
  OK(ncclAllReduce(in, out, N, ncclInt, ncclSum, comm, NULL));
  EACH(i, N) CHECK(out[i] == sum(i));
  OK(ncclBroadcast(me == 2 ? in : NULL, out, N, ncclInt, 2, comm, NULL));
  EACH(i, N) CHECK(out[i] == term(2, i));
  OK(ncclReduce(in, me == 1 ? out : NULL, N, ncclInt, ncclSum, 1, comm, NULL));
  EACH(i, N) CHECK(out[i] == (me == 1 ? sum(i) : term(2, i)));
  OK(ncclReduceScatter(in, out, N, ncclInt, ncclSum, comm, NULL));
  EACH(i, N) CHECK(out[i] == sum(me * N + i));
  OK(ncclGather(in, me == 2 ? out : NULL, N, ncclInt, 2, comm, NULL));
  if (me == 2) EACH(i, RANKS * N) CHECK(out[i] == term(i / N, i % N));
  OK(ncclAlltoAll(in, out, N, ncclInt, comm, NULL));
  EACH(i, RANKS * N) CHECK(out[i] == term(i / N, me * N + i % N));
  OK(ncclAllGather(in, out, N, ncclInt, comm, NULL));
  EACH(i, RANKS * N) CHECK(out[i] == term(i / N, i % N));
  OK(ncclScatter(me == 1 ? in : NULL, out, N, ncclInt, 1, comm, NULL));
  EACH(i, N) CHECK(out[i] == term(1, me * N + i));
  OK(ncclAllReduce(NULL, NULL, 0, ncclInt, ncclSum, comm, NULL));
  EACH(i, RANKS * N) CHECK(in[i] == term(me, i));
  CHECK(!dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD) && !dlopen("libcuda.so", RTLD_LAZY | RTLD_NOLOAD));
}

static void in_place(ncclComm_t comm, int me) {
  int *a = input(me), *b = input(me), *c = input(me), *d = input(me), *e = input(me), *f = input(me);
  OK(ncclReduceScatter(a, a + me * N, N, ncclInt, ncclSum, comm, NULL));
  OK(ncclAllGather(a + me * N, a, N, ncclInt, comm, NULL));
  EACH(i, RANKS * N) CHECK(a[i] == sum(i));
  OK(ncclAllReduce(b, b, N, ncclInt, ncclSum, comm, NULL));
  OK(ncclReduce(c, c, N, ncclInt, ncclSum, 2, comm, NULL));
  OK(ncclBcast(c, N, ncclInt, 2, comm, NULL));
  EACH(i, N) CHECK(b[i] == sum(i) && c[i] == sum(i));
  OK(ncclGather(d + me * N, d, N, ncclInt, 1, comm, NULL));
  if (me == 1) EACH(i, RANKS * N) CHECK(d[i] == term(i / N, i));
  OK(ncclScatter(e, e + me * N, N, ncclInt, 1, comm, NULL));
  EACH(i, N) CHECK(e[me * N + i] == term(1, me * N + i));
  OK(ncclAlltoAll(f, f, N, ncclInt, comm, NULL));
  EACH(i, RANKS * N) CHECK(f[i] == term(i / N, me * N + i % N));
}

/* Each code means the right type: no other type of that size gives these results. */
static void types_and_operators(ncclComm_t comm, int me) {
#define REDUCES(T, type, op, a, b, c, expected)                      \
  do {                                                             \
    T inputs[] = {a, b, c}, out[2] = {0, 99};                      \
    OK(ncclAllReduce(inputs + me, out, 1, type, op, comm, NULL));  \
    CHECK(out[0] == (T)(expected) && out[1] == 99);                \
  } while (0)
  REDUCES(int8_t, ncclInt8, ncclAvg, -100, 1, 1, -32);
  REDUCES(uint8_t, ncclUint8, ncclMax, 200, 3, 100, 200);
  REDUCES(int16_t, ringfoldInt16, ncclMin, -300, 3, 7, -300);
  REDUCES(uint16_t, ringfoldUint16, ncclMax, 40000, 3, 7, 40000);
  REDUCES(int32_t, ncclInt32, ncclProd, -5, 3, 7, -105);
  REDUCES(int32_t, ncclInt32, ncclMin, -5, 3, -7, -7);
  REDUCES(uint32_t, ncclUint32, ncclMin, 3000000000u, 3, 7, 3);
  REDUCES(int64_t, ncclInt64, ncclAvg, -9000000000, 3, 0, -2999999999);
  REDUCES(uint64_t, ncclUint64, ncclMax, 1ull << 63, 3, 7, 1ull << 63);
  REDUCES(float, ncclFloat32, ncclAvg, 1, 2, 4.5f, 2.5f);
  REDUCES(double, ncclFloat64, ncclProd, 0.5, -3, 5, -7.5);
  /* 1 + 1 + 1 = 3 */
  REDUCES(uint16_t, ncclFloat16, ncclSum, 0x3c00, 0x3c00, 0x3c00, 0x4200);
  REDUCES(uint16_t, ncclBfloat16, ncclSum, 0x3f80, 0x3f80, 0x3f80, 0x4040);
  REDUCES(uint8_t, ncclFloat8e4m3, ncclSum, 0x38, 0x38, 0x38, 0x44);
  REDUCES(uint8_t, ncclFloat8e5m2, ncclSum, 0x3c, 0x3c, 0x3c, 0x42);
}

static void premultiplied_sum(ncclComm_t comm, int me) {
  float factor = me + 0.5f, in[100], out[100];
  ncclRedOp_t op;
  EACH(i, 100) in[i] = term(me, i);
  OK(ncclRedOpCreatePreMulSum(&op, &factor, ncclFloat, ncclScalarHostImmediate, comm));
  factor = 0;
  FAILS(ncclAllReduce(in, out, 100, ncclInt, op, comm, NULL), ncclInvalidArgument, "created for f32");
  ncclComm_t other;
  OK(ncclCommInitRank(&other, 1, new_id(), 0));
  FAILS(ncclAllReduce(in, out, 100, ncclFloat, op, other, NULL), ncclInvalidArgument, "not an operator");
  OK(ncclCommDestroy(other));
  OK(ncclGroupStart());
  OK(ncclAllReduce(in, out, 100, ncclFloat, op, comm, NULL));
  OK(ncclRedOpDestroy(op, comm));
  OK(ncclGroupEnd());
  EACH(i, 100) CHECK(out[i] == 0.5f * term(0, i) + 1.5f * term(1, i) + 2.5f * term(2, i));
  FAILS(ncclRedOpDestroy(op, comm), ncclInvalidArgument, "not an operator");
  FAILS(ncclRedOpDestroy(ncclSum, comm), ncclInvalidArgument, "built-in");
}

static void nested_groups(ncclComm_t comm, int me) {
  int *in = input(me), *out = input(9), total = -1;
  OK(ncclGroupStart());
  OK(ncclGroupStart());
  EACH(peer, RANKS) {
    OK(ncclRecv(out + peer * N, N, ncclInt, peer, comm, NULL));
    OK(ncclSend(in + peer * N, N, ncclInt, peer, comm, NULL));
    OK(ncclSend(NULL, 0, ncclInt, peer, comm, NULL));
    OK(ncclRecv(NULL, 0, ncclInt, peer, comm, NULL));
  }
  OK(ncclAllReduce(in + 5, &total, 1, ncclInt, ncclSum, comm, NULL));
  OK(ncclGroupEnd());
  CHECK(total == -1);
  OK(ncclGroupEnd());
  CHECK(total == sum(5));
  EACH(i, RANKS * N) CHECK(out[i] == term(i / N, me * N + i % N));
  if (me == 0) OK(ncclSend(in, N, ncclInt, 2, comm, NULL));
  if (me == 2) OK(ncclRecv(out, N, ncclInt, 0, comm, NULL));
  if (me == 2) EACH(i, N) CHECK(out[i] == term(0, i));
}

static void sends_keep_their_order_and_exact_lengths(ncclComm_t comm, int me) {
  const int lengths[] = {1, N, 0, 7, 2 * N, 3};
  int *in = input(me), *out = input(9), next = (me + 1) % RANKS, previous = (me + RANKS - 1) % RANKS;
  EACH(k, LENGTH(lengths)) {
    if (me == 0) OK(ncclSend(in + k, lengths[k], ncclInt, 1, comm, NULL));
    if (me == 1) OK(ncclRecv(out, lengths[k], ncclInt, 0, comm, NULL));
    if (me == 1) EACH(i, lengths[k]) CHECK(out[i] == term(0, k + i));
  }

  OK(ncclGroupStart());
  OK(ncclRecv(in, RANKS * N, ncclInt, previous, comm, NULL));
  OK(ncclSend(in, RANKS * N, ncclInt, next, comm, NULL));
  OK(ncclGroupEnd());
  EACH(i, RANKS * N) CHECK(in[i] == term(previous, i));

  OK(ringfoldBarrier(comm));
  /* Every rank has left that barrier once the others' messages have come to rank 1. */
  if (me != 1) OK(ncclSend(in, 1, ncclInt, 1, comm, NULL));
  if (me == 1) EACH(peer, 2) OK(ncclRecv(out, 1, ncclInt, 2 * peer, comm, NULL));
  if (me == 1) OK(ncclSend(in, 3, ncclInt, 0, comm, NULL));
  if (me == 0) FAILS(ncclRecv(out, 8, ncclInt, 1, comm, NULL), ncclInvalidUsage, "rank 1");
  CHECK(state_after(comm, ncclSuccess) == ncclInvalidUsage);
}

static void misuse_leaves_the_communicator_usable(ncclComm_t comm, int me) {
  int x = me + 1, y = -1, pair[3] = {0};
  ncclComm_t other;
  FAILS(ncclAllReduce(&x, &y, 1, ncclInt, ncclSum, NULL, NULL), ncclInvalidArgument, "ncclAllReduce: comm is NULL");
  FAILS(ncclAllReduce(&x, &y, 1, 12, ncclSum, comm, NULL), ncclInvalidArgument, "12 is not an ncclDataType_t");
  FAILS(ncclAllReduce(&x, &y, 1, -1, ncclSum, comm, NULL), ncclInvalidArgument, "ncclDataType_t");
  FAILS(ncclAllReduce(&x, &y, 1, ncclInt, -1, comm, NULL), ncclInvalidArgument, "not an operator");
  FAILS(ncclAllReduce(NULL, &y, 1, ncclInt, ncclSum, comm, NULL), ncclInvalidArgument, "sendbuff is NULL");
  FAILS(ncclAllReduce(pair, pair + 1, 2, ncclInt, ncclSum, comm, NULL), ncclInvalidArgument, "overlap");
  FAILS(ncclAllGather(&x, &y, SIZE_MAX / 2, ncclInt, comm, NULL), ncclInvalidArgument, "too large");
  FAILS(ncclBcast(&x, 1, ncclInt, RANKS, comm, NULL), ncclInvalidArgument, "root is 3");
  FAILS(ncclSend(&x, 1, ncclInt, -1, comm, NULL), ncclInvalidArgument, "peer is -1");
  FAILS(ncclSend(&x, 1, ncclInt, me, comm, NULL), ncclInvalidUsage, "same group");
  OK(ncclGroupStart());
  OK(ncclRecv(&y, 1, ncclInt, me, comm, NULL));
  FAILS(ncclGroupEnd(), ncclInvalidUsage, "same group");
  FAILS(ncclCommCount(comm, NULL), ncclInvalidArgument, "count is NULL");
  FAILS(ncclGroupEnd(), ncclInvalidUsage, "no group");

  OK(ncclGroupStart());
  OK(ncclAllReduce(&x, &y, 1, ncclInt, ncclSum, comm, NULL));
  FAILS(ncclBcast(&x, 1, ncclInt, -2, comm, NULL), ncclInvalidArgument, "root is -2");
  FAILS(ncclGroupEnd(), ncclInvalidArgument, "ncclGroupEnd: root is -2");
  OK(ncclGroupStart());
  OK(ncclAllReduce(&x, &y, 1, ncclInt, ncclSum, comm, NULL));
  FAILS(ncclCommInitRank(&other, 1, new_id(), 0), ncclInvalidUsage, "both");
  FAILS(ncclGroupEnd(), ncclInvalidUsage, "both");
  OK(ncclGroupStart());
  OK(ncclGroupEnd());
  CHECK(y == -1);
  OK(ncclAllReduce(&x, &y, 1, ncclInt, ncclSum, comm, NULL));
  CHECK(y == 6 && state(comm) == ncclSuccess);
}

static void ranks_that_disagree(ncclComm_t comm, int me) {
  int data[2] = {0};
  FAILS(ncclAllReduce(data, data, 1 + (me == 1), ncclInt, ncclSum, comm, NULL), ncclInvalidUsage, "differs");
  CHECK(state(comm) == ncclInvalidUsage);
}

static void append_digits(void *left, const void *right, size_t count, void *base) {
  EACH(i, count) {
    uint64_t *digits = (uint64_t *)left + i, more = ((const uint64_t *)right)[i];
    for (uint64_t rest = more; rest; rest /= *(int *)base) *digits *= *(int *)base;
    *digits += more;
  }
}

static void extensions(ncclComm_t comm, int me) {
  static _Atomic int arrived;
  usleep(10000 * me);
  arrived++;
  OK(ringfoldBarrier(comm));
  CHECK(arrived == RANKS);

  int out[1];
  ncclRedOp_t op;
  int bits[RANKS] = {0x17, 0x33, 0x75}, expected[] = {0x11, 0x77, 0x51};
  EACH(kind, 3) {
    OK(ringfoldRedOpCreateBitwise(&op, kind, comm));
    OK(ncclAllReduce(bits + me, out, 1, ncclInt, op, comm, NULL));
    CHECK(out[0] == expected[kind]);
  }
  FAILS(ncclAllReduce(bits, out, 1, ncclFloat, op, comm, NULL), ncclInvalidArgument, "integers");
  FAILS(ringfoldRedOpCreateBitwise(&op, 3, comm), ncclInvalidArgument, "ringfoldBitwise_t");

  int base = 10;
  uint64_t digits[2] = {me + 1, 9 - me};
  OK(ringfoldRedOpCreateHost(&op, append_digits, &base, ncclUint64, 0, comm));
  OK(ncclAllReduce(digits, digits, 2, ncclUint64, op, comm, NULL));
  CHECK(digits[0] == 123 && digits[1] == 987);
}

static void uneven_collectives(ncclComm_t comm, int me) {
  const size_t counts[RANKS] = {2, 0, N}, starts[RANKS] = {0, 2, 2};
  int *in = input(me), *out = input(9);
  int *own_in = counts[me] ? in : NULL, *own_out = counts[me] ? out : NULL;
  OK(ringfoldAllGatherv(own_in, out, counts, ncclInt, comm, NULL));
  EACH(i, 2 + N) CHECK(out[i] == (i < 2 ? term(0, i) : term(2, i - 2)));
  OK(ringfoldReduceScatterv(in, own_out, counts, ncclInt, ncclSum, comm, NULL));
  EACH(i, counts[me]) CHECK(out[i] == sum(starts[me] + i));
  EACH(root, RANKS) {
    const size_t *known = me == root ? counts : NULL;
    OK(ringfoldScatterv(me == root ? in : NULL, known, own_out, counts[me], ncclInt, root, comm, NULL));
    EACH(i, counts[me]) CHECK(out[i] == term(root, starts[me] + i));
    OK(ringfoldGatherv(own_in, counts[me], me == root ? out : NULL, known, ncclInt, root, comm, NULL));
    if (me == root) EACH(i, 2 + N) CHECK(out[i] == (i < 2 ? term(0, i) : term(2, i - 2)));
  }

  /* Rank `from` sends 100 * from * (to + 1) elements to rank `to`, so rank 0 sends nothing. */
  size_t sent[RANKS], received[RANKS];
  EACH(peer, RANKS) {
    sent[peer] = 100 * me * (peer + 1);
    received[peer] = 100 * peer * (me + 1);
  }
  OK(ncclGroupStart());
  OK(ringfoldAlltoAllv(me ? in : NULL, sent, out, received, ncclInt, comm, NULL));
  memset(sent, 0xff, sizeof sent); /* The call has copied its counts. */
  OK(ncclGroupEnd());
  int *next = out;
  EACH(from, RANKS) EACH(i, received[from]) CHECK(*next++ == term(from, 50 * from * me * (me + 1) + i));

  int *whole = input(me);
  OK(ringfoldReduceScatterv(whole, whole + starts[me], counts, ncclInt, ncclSum, comm, NULL));
  OK(ringfoldAllGatherv(whole + starts[me], whole, counts, ncclInt, comm, NULL));
  EACH(i, 2 + N) CHECK(whole[i] == sum(i));

  FAILS(ringfoldAllGatherv(in, out, NULL, ncclInt, comm, NULL), ncclInvalidArgument, "counts is NULL");
  FAILS(ringfoldAlltoAllv(in, sent, out, received, ncclInt, comm, NULL), ncclInvalidArgument, "too large");
  FAILS(ringfoldGatherv(in, 7, out, counts, ncclInt, me, comm, NULL), ncclInvalidArgument, "has 7 elements");
}

struct candidate {
  double cost, rank, index;
};

static struct candidate candidate(int rank, int i) { return (struct candidate){(i + rank) % RANKS + i, rank, i}; }

static void keep_cheaper(void *left, const void *right, size_t count, void *context) {
  struct candidate *best = left;
  const struct candidate *other = right;
  CHECK(context == keep_cheaper);
  EACH(i, count) if (other[i].cost < best[i].cost) best[i] = other[i];
}

static int is_cheapest(struct candidate found, int i) {
  return found.cost == i && found.rank == (RANKS - i % RANKS) % RANKS && found.index == i;
}

/* Chunks and tiles end at counts of doubles that 3 does not divide, unless the operator has a record size. */
static void records_are_never_cut(ncclComm_t comm, int me) {
  struct candidate *in = malloc(N * sizeof *in), *out = malloc(N * sizeof *out);
  EACH(i, N) in[i] = candidate(me, i);
  ncclRedOp_t op;
  OK(ringfoldRedOpCreateRecord(&op, keep_cheaper, keep_cheaper, sizeof *in, 1, comm));
  const size_t lengths[] = {1, 1000, N};
  EACH(k, LENGTH(lengths)) {
    memset(out, 0, N * sizeof *out);
    OK(ncclAllReduce(in, out, 3 * lengths[k], ncclDouble, op, comm, NULL));
    EACH(i, lengths[k]) CHECK(is_cheapest(out[i], i));
  }
  OK(ncclReduceScatter(in, out, 1001 * sizeof *in, ncclChar, op, comm, NULL));
  EACH(i, 1001) CHECK(is_cheapest(out[i], 1001 * me + i));
  size_t counts[RANKS] = {3 * 5, 3 * 9001, 3 * 2}, starts[RANKS] = {0, 5, 9006};
  OK(ringfoldReduceScatterv(in, out, counts, ncclDouble, op, comm, NULL));
  EACH(i, counts[me] / 3) CHECK(is_cheapest(out[i], starts[me] + i));

  counts[1]++;
  FAILS(ringfoldReduceScatterv(in, out, counts, ncclDouble, op, comm, NULL), ncclInvalidArgument, "whole number");
  FAILS(ncclAllReduce(in, out, 1000, ncclDouble, op, comm, NULL), ncclInvalidArgument, "records of 24 bytes");
  FAILS(ringfoldRedOpCreateRecord(&op, keep_cheaper, NULL, 0, 1, comm), ncclInvalidArgument, "1 to 4096");
  FAILS(ringfoldRedOpCreateRecord(&op, keep_cheaper, NULL, 4097, 1, comm), ncclInvalidArgument, "1 to 4096");
}

static void hints_and_refusals(ncclComm_t comm, int me) {
  void *registration = &me;
  ncclWindow_t window = registration;
  OK(ncclCommRegister(comm, &me, sizeof me, &registration));
  OK(ncclCommWindowRegister(comm, &me, sizeof me, &window, NCCL_WIN_DEFAULT));
  CHECK(!registration && !window);
  OK(ncclCommDeregister(comm, registration));
  OK(ncclCommWindowDeregister(comm, window));

  /* These are newer than Ringfold's header. */
  struct { size_t size; unsigned magic, version; int rank, ranks, device, nvml; char rest[9]; } properties = {
      40, 0xcafebeef, 22900, -1, -1, 5, 5, "XXXXXXXXX"};
  int (*query)(ncclComm_t, void *) = dlsym(RTLD_DEFAULT, "ncclCommQueryProperties");
  OK(query(comm, &properties));
  CHECK(properties.rank == me && properties.ranks == RANKS && !memcmp(properties.rest, "\0\0\0\0\0\0\0\0X", 9));
  int (*suspend)(void *, int) = dlsym(RTLD_DEFAULT, "pncclCommSuspend");
  FAILS(suspend(comm, 1), ncclInvalidUsage, "does not support suspending");
#if NCCL_VERSION_CODE >= 23200
  int total;
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  OK(ncclAllReduceConfig(&me, &total, 1, ncclInt, ncclSum, comm, NULL, &config));
  CHECK(total == 3);
  OK(ncclBroadcastConfig(&me, &total, 1, ncclInt, 2, comm, NULL, NULL));
  CHECK(total == 2);
  config.launchCompletionEvent = (cudaEvent_t)&me;
  FAILS(ncclAllReduceConfig(&me, &total, 1, ncclInt, ncclSum, comm, NULL, &config), ncclInvalidUsage, "Event");
  OK(ncclGroupStart());
  FAILS(ncclGroupSimulateEnd(NULL), ncclInvalidUsage, "does not support");
  FAILS(ncclGroupEnd(), ncclInvalidUsage, "no group");
#endif
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      ON_RANKS(collectives),         ON_RANKS(in_place),      ON_RANKS(types_and_operators),
      ON_RANKS(premultiplied_sum),   ON_RANKS(nested_groups), ON_RANKS(misuse_leaves_the_communicator_usable),
      ON_RANKS(ranks_that_disagree), ON_RANKS(extensions),    ON_RANKS(hints_and_refusals),
      ON_RANKS(uneven_collectives),  ON_RANKS(records_are_never_cut),
      ON_RANKS(sends_keep_their_order_and_exact_lengths),
  };
  return run(tests, LENGTH(tests), NULL, argc > 1 ? argv[1] : NULL);
}
