/* What the C tests share. They compile against Ringfold's nccl.h and against NVIDIA's.
 * A program runs the case that its argument names, and with no argument lists its cases. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <ringfold.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define EACH(i, n) for (int i = 0; i < (int)(n); i++)

#define CHECK(condition)                                                                                \
  do {                                                                                                  \
    if (condition) break;                                                                               \
    fprintf(stderr, "%s:%d: %s\nlast error: %s\n", __FILE__, __LINE__, #condition, ncclGetLastError(NULL)); \
    _exit(1);                                                                                           \
  } while (0)
#define OK(call) CHECK((call) == ncclSuccess)
#define FAILS(call, code, words) CHECK((call) == (code) && strstr(ncclGetLastError(NULL), words))

enum { RANKS = 3 };

/* Element `i` of a rank's input. Sums of these are exact as floats. */
static inline int term(int rank, int i) { return (rank + 2) * (i % 251) + 7 * rank - i % 13; }

static inline int sum(int i) { return term(0, i) + term(1, i) + term(2, i); }

static inline ncclUniqueId new_id(void) {
  ncclUniqueId id;
  OK(ncclGetUniqueId(&id));
  return id;
}

static inline ncclResult_t state(ncclComm_t comm) {
  ncclResult_t result;
  OK(ncclCommGetAsyncError(comm, &result));
  return result;
}

/* Polls until the state is no longer `from`. */
static inline ncclResult_t state_after(ncclComm_t comm, ncclResult_t from) {
  while (state(comm) == from) usleep(500);
  return state(comm);
}

/* Waits until another process has ended and been reaped, and until that would have been noticed. */
static inline void wait_for_exit(pid_t process) {
  while (!kill(process, 0)) usleep(500);
  usleep(100000);
}

static inline int has_place(ncclComm_t comm, int rank, int size) {
  int r, n;
  return !ncclCommUserRank(comm, &r) && !ncclCommCount(comm, &n) && r == rank && n == size;
}

struct rank {
  void (*prepare)(int), (*body)(ncclComm_t, int);
  ncclUniqueId id;
  int rank;
  pthread_t thread;
};

static inline void *run_rank(void *argument) {
  struct rank *me = argument;
  ncclComm_t comm;
  if (me->prepare) me->prepare(me->rank);
  OK(ncclCommInitRank(&comm, RANKS, me->id, me->rank));
  me->body(comm, me->rank);
  OK(ncclCommDestroy(comm));
  return NULL;
}

/* Runs `body` on a thread for each rank. `prepare`, if any, comes before the joining. */
static inline void on_threads(void (*prepare)(int), void (*body)(ncclComm_t, int)) {
  struct rank ranks[RANKS];
  ncclUniqueId id = new_id();
  EACH(r, RANKS) {
    ranks[r] = (struct rank){.prepare = prepare, .body = body, .id = id, .rank = r};
    CHECK(!pthread_create(&ranks[r].thread, NULL, run_rank, &ranks[r]));
  }
  EACH(r, RANKS) pthread_join(ranks[r].thread, NULL);
}

/* A case has either a body for each rank, or one for the whole program. */
struct test {
  const char *name;
  void (*rank)(ncclComm_t, int), (*whole)(void);
};
#define ON_RANKS(name) {#name, name, NULL}
#define ALONE(name) {#name, NULL, name}

static inline int run(const struct test *tests, size_t count, void (*prepare)(int), const char *name) {
  alarm(120); /* A hang ends by itself. */
  EACH(i, count) {
    if (!name) puts(tests[i].name);
    if (!name || strcmp(name, tests[i].name)) continue;
    if (tests[i].rank) on_threads(prepare, tests[i].rank);
    else tests[i].whole();
    return 0;
  }
  return name != NULL;
}
