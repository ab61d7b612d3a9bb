/* Calls on a GPU, through whichever driver is on the loader's path. Ranks share devices if there are few. */
#include "harness.h"

enum { N = 3001, BYTES = N * sizeof(int) };
typedef void *handle;

/* The driver's functions all return an int, and take integers and pointers. */
static void *driver;
#define CU(name, ...) CHECK(!((int (*)())dlsym(driver, "cu" #name))(__VA_ARGS__))

static void load_driver(void) {
  CHECK((driver = dlopen("libcuda.so.1", RTLD_NOW)));
  CU(Init, 0);
}

static int device_of(int rank) {
  int count;
  CU(DeviceGetCount, &count);
  return rank % count;
}

static void use_device(int rank) {
  handle context;
  CU(DevicePrimaryCtxRetain, &context, device_of(rank));
  CU(CtxSetCurrent, context);
}

static handle current_context(void) {
  handle context;
  CU(CtxGetCurrent, &context);
  return context;
}

static cudaStream_t new_stream(void) {
  cudaStream_t stream;
  CU(StreamCreate, &stream, 1);
  return stream;
}

static void fill(int *buffer, int rank) {
  int data[N];
  EACH(i, N) data[i] = term(rank, i);
  CU(MemcpyHtoD_v2, buffer, data, (size_t)BYTES);
  CU(StreamSynchronize, NULL);
}

static int *input(int rank) {
  void *buffer;
  OK(ncclMemAlloc(&buffer, BYTES));
  fill(buffer, rank);
  return buffer;
}

#define HOLDS(buffer, stream, expected)                \
  do {                                                 \
    int copy[N];                                       \
    CU(StreamSynchronize, stream);                     \
    CU(MemcpyDtoH_v2, copy, buffer, (size_t)BYTES);    \
    EACH(i, N) CHECK(copy[i] == (expected));           \
  } while (0)

static void sleep_briefly(void *unused) {
  (void)unused;
  usleep(50000);
}

/* Holds up what comes next on the stream. */
static void delay(cudaStream_t stream) { CU(LaunchHostFunc, stream, sleep_briefly, NULL); }

/* Rank 1 has no part, and passes NULL for it. */
static void uneven_parts(ncclComm_t comm, int me) {
  const size_t counts[RANKS] = {1000, 0, N - 1000};
  int *in = input(me), *part = me == 1 ? NULL : input(9), *out = input(9);
  cudaStream_t stream = new_stream();
  OK(ringfoldReduceScatterv(in, part, counts, ncclInt, ncclSum, comm, stream));
  OK(ringfoldAllGatherv(part, out, counts, ncclInt, comm, stream));
  HOLDS(out, stream, sum(i));
  OK(ringfoldScatterv(in, counts, part, counts[me], ncclInt, 1, comm, stream));
  OK(ringfoldGatherv(part, counts[me], out, counts, ncclInt, 2, comm, stream));
  HOLDS(out, stream, me == 2 ? term(1, i) : sum(i));
  /* Every rank sends its parts to rank 0 alone, so rank 1 neither sends nor receives. */
  size_t sent[RANKS] = {counts[me]}, none[RANKS] = {0};
  OK(ringfoldAlltoAllv(me == 1 ? NULL : in, sent, me ? NULL : out, me ? none : counts, ncclInt, comm, stream));
  if (me == 0) HOLDS(out, stream, i < 1000 ? term(0, i) : term(2, i - 1000));

  /* The same communicator on host memory. Only rank 1's pointer shows that its empty part is there too. */
  int own[N], whole[N];
  EACH(i, N) own[i] = term(me, i);
  CU(StreamSynchronize, stream);
  OK(ringfoldGatherv(own, counts[me], whole, counts, ncclInt, 0, comm, NULL));
  if (me == 0) EACH(i, N) CHECK(whole[i] == (i < 1000 ? term(0, i) : term(2, i - 1000)));
}

static void order_across_streams(ncclComm_t comm, int me) {
  int *a = input(me), *b = input(9), device;
  CHECK(!ncclCommCuDevice(comm, &device) && device == device_of(me));
  cudaStream_t first = new_stream(), second = new_stream();
  OK(ncclAllReduce(b, b, N, ncclInt, ncclSum, comm, NULL));
  CU(CtxSetCurrent, NULL);
  OK(ncclAllReduce(NULL, NULL, 0, ncclInt, ncclSum, comm, first));
  CHECK(!current_context());
  use_device(me);
  delay(first);
  OK(ncclAllReduce(a, a, N, ncclInt, ncclSum, comm, first));
  OK(ncclAllReduce(a, b, N, ncclInt, ncclSum, comm, second));
  HOLDS(b, second, RANKS * sum(i));
  OK(ncclCommFinalize(comm));
  CHECK(!ncclMemFree(a) && !ncclMemFree(NULL));
  FAILS(ncclMemFree(a), ncclInvalidArgument, "not a live allocation");
}

static void pinned_memory_follows_the_stream(ncclComm_t comm, int me) {
  int *source = input(me), *registered = aligned_alloc(4096, 4 * 4096), *allocated, pageable[N];
  cudaStream_t stream = new_stream();
  CU(MemHostAlloc, &allocated, (size_t)BYTES, 3);
  CU(MemHostRegister_v2, registered, (size_t)4 * 4096, 3);
  EACH(i, N) allocated[i] = registered[i] = pageable[i] = me;
  OK(ringfoldBarrier(comm));
  delay(stream);
  CU(MemcpyDtoHAsync_v2, registered, source, (size_t)BYTES, stream);
  OK(ncclAllReduce(registered, allocated, N, ncclInt, ncclSum, comm, stream));
  OK(ncclAllReduce(pageable, pageable, N, ncclInt, ncclSum, comm, stream));
  EACH(i, N) CHECK(pageable[i] == 3);
  FAILS(ncclAllReduce(pageable, source, N, ncclInt, ncclSum, comm, stream), ncclInvalidArgument, "host memory");
  CU(StreamSynchronize, stream);
  EACH(i, N) CHECK(allocated[i] == sum(i));
}

static void a_device_scalar_is_read_when_the_work_runs(ncclComm_t comm, int me) {
  int *data = input(me), *scalar = input(me);
  cudaStream_t stream = new_stream();
  ncclRedOp_t op;
  FAILS(ncclRedOpCreatePreMulSum(&op, &me, ncclInt, ncclScalarDevice, comm), ncclInvalidArgument, "pageable");
  OK(ncclRedOpCreatePreMulSum(&op, scalar, ncclInt, ncclScalarDevice, comm));
  CU(MemsetD32Async, scalar, me + 2, (size_t)1, stream);
  OK(ncclAllReduce(data, data, N, ncclInt, op, comm, stream));
  OK(ncclRedOpDestroy(op, comm));
  HOLDS(data, stream, 2 * term(0, i) + 3 * term(1, i) + 4 * term(2, i));
}

static void a_split_keeps_the_device(ncclComm_t comm, int me) {
  int *data = input(me), device;
  cudaStream_t stream = new_stream();
  ncclComm_t part;
  OK(ncclCommSplit(comm, 0, -me, &part, NULL));
  CHECK(!ncclCommCuDevice(part, &device) && device == device_of(me));
  OK(ncclBcast(data, N, ncclInt, 0, part, stream));
  OK(ncclCommDestroy(part));
  HOLDS(data, stream, term(2, i));
}

static void one_thread_and_no_change_of_context(void) {
  ncclComm_t comms[RANKS];
  cudaStream_t streams[RANKS];
  int devices[RANKS], *in[RANKS], *out[RANKS], missing = 1000;
  FAILS(ncclCommInitAll(comms, 1, &missing), ncclInvalidArgument, "no device 1000");
  load_driver();
  EACH(r, RANKS) {
    use_device(r + 1);
    devices[r] = device_of(r + 1), in[r] = input(r), out[r] = input(9), streams[r] = new_stream();
  }
  handle context = current_context();
  OK(ncclCommInitAll(comms, RANKS, devices));
  OK(ncclGroupStart());
  EACH(r, RANKS) OK(ncclAllReduce(in[r], out[r], N, ncclInt, ncclSum, comms[r], streams[r]));
  OK(ncclGroupEnd());
  EACH(r, RANKS) OK(ncclCommDestroy(comms[r]));
  CHECK(current_context() == context);
  EACH(r, RANKS) {
    use_device(r + 1);
    HOLDS(out[r], streams[r], sum(i));
  }
}

static void the_device_that_init_binds(void) {
  ncclComm_t early, late;
  int device, pageable = 0, *pinned;
  OK(ncclCommInitRank(&early, 1, new_id(), 0));
  EACH(i, 2) OK(ncclBcast(&pageable, 1, ncclInt, 0, early, NULL));
  /* Another library comes and goes first. */
  void *other = dlopen("libresolv.so.2", RTLD_NOW);
  OK(ncclBcast(&pageable, 1, ncclInt, 0, early, NULL));
  CHECK(other && !dlclose(other));
  CHECK(!dlopen("libresolv.so.2", RTLD_NOW | RTLD_NOLOAD)); /* Ringfold has not kept it loaded. */
  load_driver();
  OK(ncclCommInitRank(&late, 1, new_id(), 0));
  CHECK(!ncclCommCuDevice(late, &device) && device == 0 && !current_context());
  use_device(0);
  int *data = input(0);
  FAILS(ncclBcast(data, N, ncclInt, 0, early, NULL), ncclInvalidUsage, "cudaSetDevice");
  CU(MemHostAlloc, &pinned, (size_t)BYTES, 3);
  FAILS(ncclBcast(pinned, N, ncclInt, 0, early, NULL), ncclInvalidUsage, "cudaSetDevice");
  OK(ncclBcast(&pageable, 1, ncclInt, 0, early, NULL));
}

static void a_driver_with_no_gpu_leaves_the_host(void) {
  ncclComm_t comm;
  int device;
  void *memory;
  CHECK(!setenv("CUDA_VISIBLE_DEVICES", "", 1) && !setenv("STAND_IN_DEVICES", "0", 1));
  CHECK(dlopen("libcuda.so.1", RTLD_NOW));
  OK(ncclCommInitRank(&comm, 1, new_id(), 0));
  CHECK(!ncclCommCuDevice(comm, &device) && device == -1);
  CHECK(ncclMemAlloc(&memory, 1) == ncclUnhandledCudaError && ncclCommInitAll(&comm, 1, NULL) == ncclUnhandledCudaError);
}

/* Runs a process for each rank, as graphs need where ranks share a GPU. */
static void on_processes(void (*body)(ncclComm_t, int)) {
  int ids[2], status;
  CHECK(!pipe(ids));
  EACH(r, RANKS) {
    if (fork()) continue;
    alarm(100);
    struct rank me = {.prepare = use_device, .body = body, .rank = r};
    CHECK(read(ids[0], &me.id, sizeof me.id) == sizeof me.id);
    load_driver();
    run_rank(&me);
    exit(0);
  }
  ncclUniqueId id = new_id();
  EACH(r, RANKS) CHECK(write(ids[1], &id, sizeof id) == sizeof id);
  while (wait(&status) > 0) CHECK(status == 0);
}

static void capture_and_replay(ncclComm_t comm, int me) {
  int *in = input(9), *total = input(9), *passed = input(9), pageable = 0, previous = (me + RANKS - 1) % RANKS;
  cudaStream_t stream = new_stream(), other = new_stream();
  handle graph, instance;
  CU(StreamBeginCapture_v2, stream, 0);
  FAILS(ncclBcast(&pageable, 1, ncclInt, 0, comm, stream), ncclInvalidUsage, "pageable");
  OK(ncclGroupStart());
  OK(ncclBcast(in, N, ncclInt, 0, comm, stream));
  OK(ncclBcast(total, N, ncclInt, 0, comm, other));
  FAILS(ncclGroupEnd(), ncclInvalidUsage, "captur");
  OK(ncclAllReduce(in, total, N, ncclInt, ncclSum, comm, stream));
  OK(ncclGroupStart());
  OK(ncclSend(in, N, ncclInt, (me + 1) % RANKS, comm, stream));
  OK(ncclRecv(passed, N, ncclInt, previous, comm, stream));
  OK(ncclGroupEnd());
  CU(StreamEndCapture, stream, &graph);
  CU(GraphInstantiateWithFlags, &instance, graph, 0ull);
  EACH(replay, 3) {
    fill(in, me + replay);
    CU(GraphLaunch, instance, stream);
    OK(ncclBcast(in, N, ncclInt, 1, comm, stream));
    HOLDS(total, stream, term(replay, i) + term(replay + 1, i) + term(replay + 2, i));
    HOLDS(passed, stream, term(previous + replay, i));
    HOLDS(in, stream, term(1 + replay, i));
  }
  CHECK(state(comm) == ncclSuccess);
}

static void graphs(void) { on_processes(capture_and_replay); }

/* Rank 0 waits on its stream for ranks that never call, and aborts a part of its own to get free. */
static void abort_stuck_work(ncclComm_t comm, int me) {
  int *data = input(me);
  cudaStream_t stream = new_stream();
  ncclComm_t part;
  OK(ncclCommSplit(comm, 0, 0, &part, NULL));
  if (me == 0) OK(ncclAllReduce(data, data, N, ncclInt, ncclSum, part, stream));
  else CHECK(state_after(part, ncclSuccess) == ncclRemoteError && strstr(ncclGetLastError(part), "rank 0 aborted"));
  OK(ncclCommAbort(part));
  CU(StreamSynchronize, stream);
}

static void abort_frees_the_stream(void) { on_processes(abort_stuck_work); }

/* Rank 0 exits once its stream is done, and only then do the others make the call. */
static void outlive_the_root(ncclComm_t comm, int me) {
  int *data = input(me), root = getpid();
  cudaStream_t stream = new_stream();
  OK(ncclBcast(&root, 1, ncclInt, 0, comm, NULL));
  if (me) wait_for_exit(root);
  OK(ncclBcast(data, N, ncclInt, 0, comm, stream));
  HOLDS(data, stream, term(0, i));
  OK(state(comm));
  exit(0);
}

static void exit_without_destroying(void) { on_processes(outlive_the_root); }

static void prepare(int rank) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load_driver);
  use_device(rank);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      ON_RANKS(order_across_streams),
      ON_RANKS(uneven_parts),
      ON_RANKS(pinned_memory_follows_the_stream),
      ON_RANKS(a_device_scalar_is_read_when_the_work_runs),
      ON_RANKS(a_split_keeps_the_device),
      ALONE(one_thread_and_no_change_of_context),
      ALONE(the_device_that_init_binds),
      ALONE(a_driver_with_no_gpu_leaves_the_host),
      ALONE(graphs),
      ALONE(exit_without_destroying),
      ALONE(abort_frees_the_stream),
  };
  return run(tests, LENGTH(tests), prepare, argc > 1 ? argv[1] : NULL);
}
