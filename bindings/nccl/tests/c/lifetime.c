/* Making, regrouping and ending communicators, and the variables that shape them. */
#include "harness.h"

#include <dirent.h>
#include <netinet/in.h>
#include <sys/mman.h>

static void join_all(ncclComm_t *comms, int size) {
  ncclUniqueId id = new_id();
  OK(ncclGroupStart());
  EACH(r, size) {
    OK(ncclCommInitRank(&comms[r], size, id, r));
    CHECK(comms[r]);
  }
  OK(ncclGroupEnd());
}

/* One thread drives all ranks through a sum that no queue can hold. */
static void sum_together(ncclComm_t *comms) {
  enum { N = 600001 };
  static int data[RANKS][N];
  OK(ncclGroupStart());
  EACH(r, RANKS) {
    EACH(i, N) data[r][i] = term(r, i);
    OK(ncclAllReduce(data[r], data[r], N, ncclInt, ncclSum, comms[r], NULL));
  }
  OK(ncclGroupEnd());
  EACH(r, RANKS) EACH(i, N) CHECK(data[r][i] == sum(i));
}

static int entries(const char *path) {
  int count = 0;
  DIR *directory = opendir(path);
  while (readdir(directory)) count++;
  closedir(directory);
  return count;
}

static void one_thread_drives_all_ranks(void) {
  ncclComm_t comms[RANKS];
  int descriptors = entries("/proc/self/fd"), threads = entries("/proc/self/task"), x = 0;
  join_all(comms, RANKS);
  sum_together(comms);
  OK(ncclGroupStart());
  EACH(r, RANKS) OK(ncclCommFinalize(comms[r]));
  OK(ncclGroupEnd());
  FAILS(ncclCommFinalize(comms[0]), ncclInvalidArgument, "already");
  FAILS(ncclBcast(&x, 1, ncclInt, 0, comms[0], NULL), ncclInvalidUsage, "finalized");
  OK(ncclGroupStart());
  EACH(r, RANKS) OK(r ? ncclCommDestroy(comms[r]) : ncclCommAbort(comms[r]));
  OK(ncclGroupEnd());
  FAILS(ncclCommDestroy(comms[1]), ncclInvalidArgument, "destroyed");
  FAILS(ncclBcast(&x, 1, ncclInt, 0, comms[0], NULL), ncclInvalidArgument, "destroyed");
  CHECK(!ncclCommFinalize(NULL) && !ncclCommDestroy(NULL) && !ncclCommAbort(NULL));
  EACH(tries, 5000) if (entries("/proc/self/task") > threads) usleep(1000);
  CHECK(entries("/proc/self/task") == threads && entries("/proc/self/fd") == descriptors);
}

static void non_blocking(void) {
  ncclComm_t comms[RANKS], parts[RANKS], blocking;
  ncclUniqueId ids[2] = {new_id(), new_id()};
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  int x = 0;
  EACH(r, RANKS) {
    if (r) CHECK(state(comms[0]) == ncclInProgress);
    if (r) FAILS(ncclBcast(&x, 1, ncclInt, 0, comms[0], NULL), ncclInvalidArgument, "not ready");
    CHECK(ncclCommInitRankScalable(&comms[r], RANKS, r, 2, ids, &config) == ncclInProgress);
  }
  EACH(r, RANKS) OK(state_after(comms[r], ncclInProgress));
  sum_together(comms);

  EACH(r, RANKS) {
    if (r) CHECK(state(comms[0]) == ncclInProgress);
    CHECK(ncclCommSplit(comms[r], 0, -r, &parts[RANKS - 1 - r], NULL) == ncclInProgress);
  }
  EACH(r, RANKS) OK(state_after(comms[r], ncclInProgress));
  EACH(r, RANKS) CHECK(has_place(parts[r], r, RANKS));
  sum_together(parts);

  join_all(&blocking, 1);
  OK(ncclGroupStart());
  OK(ncclBcast(&x, 1, ncclInt, 0, blocking, NULL));
  FAILS(ncclBcast(&x, 1, ncclInt, 0, comms[0], NULL), ncclInvalidArgument, "non-blocking");
  CHECK(ncclGroupEnd() == ncclInvalidArgument);
  EACH(r, RANKS) {
    CHECK(ncclCommFinalize(comms[r]) == ncclInProgress);
    OK(state_after(comms[r], ncclInProgress));
    OK(ncclCommDestroy(comms[r]));
  }
}

static void configs_of_any_version(void) {
  /* Each ends where readable memory does. The shortest has no `blocking`. */
  char *end = (char *)mmap(NULL, 1 << 17, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + (1 << 16);
  CHECK(!mprotect(end, 1 << 16, PROT_NONE));
  size_t sizes[] = {16, 24, 80, 120, 1024};
  ncclComm_t comm;
  EACH(i, LENGTH(sizes)) {
    struct { size_t size; unsigned magic, version; int blocking; } head = {sizes[i], 0xcafebeef, 99999, 0};
    memcpy(end - sizes[i], &head, sizes[i] < sizeof head ? sizes[i] : sizeof head);
    CHECK(ncclCommInitRankConfig(&comm, 1, new_id(), 0, (void *)(end - sizes[i])) == (i ? ncclInProgress : ncclSuccess));
    OK(state_after(comm, ncclInProgress));
    OK(ncclCommDestroy(comm));
  }
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  ncclUniqueId id = new_id(), blank = {{0}};
  config.blocking = 2;
  FAILS(ncclCommInitRankConfig(&comm, 1, id, 0, &config), ncclInvalidArgument, "blocking is 2");
  config.magic = 1;
  FAILS(ncclCommInitRankConfig(&comm, 1, id, 0, &config), ncclInvalidArgument, "NCCL_CONFIG_INITIALIZER");
  FAILS(ncclCommInitRank(&comm, 2, id, 2), ncclInvalidArgument, "rank is 2");
  FAILS(ncclCommInitRank(&comm, INT_MAX, id, 0), ncclInvalidArgument, "ranks");
  FAILS(ncclCommInitRank(NULL, 1, id, 0), ncclInvalidArgument, "NULL");
  FAILS(ncclCommInitRank(&comm, 2, blank, 0), ncclInvalidArgument, "id is damaged");
  CHECK(!comm);
}

static void a_failed_init_ends_its_group(void) {
  ncclComm_t comms[2];
  ncclUniqueId ids[2] = {new_id(), {{0}}};
  OK(ncclGroupStart());
  EACH(r, 2) OK(ncclCommInitRank(&comms[r], 2, ids[r], r));
  FAILS(ncclGroupEnd(), ncclInvalidArgument, "id is damaged");
  CHECK(state_after(comms[0], ncclInProgress) == ncclRemoteError);
  EACH(r, 2) OK(ncclCommAbort(comms[r]));
}

static void split(ncclComm_t comm, int me) {
  ncclComm_t part, again, whole;
  int order[RANKS];
  OK(ncclCommSplit(comm, me == 1 ? NCCL_SPLIT_NOCOLOR : 7, -me, &part, NULL));
  CHECK(me == 1 ? !part : has_place(part, me == 0, 2));
  if (part) OK(ncclAllGather(&me, order, 1, ncclInt, part, NULL));
  if (part) CHECK(order[0] == 2 && order[1] == 0);
  OK(ncclGroupStart());
  OK(ncclCommSplit(comm, me, 0, &again, NULL));
  OK(ncclCommSplit(comm, 0, 0, &whole, NULL));
  OK(ncclGroupEnd());
  CHECK(has_place(again, 0, 1) && has_place(whole, me, RANKS));
  CHECK(!ncclCommDestroy(part) && !ncclCommDestroy(again) && !ncclCommDestroy(whole));
  FAILS(ncclCommSplit(comm, -2, 0, &part, NULL), ncclInvalidArgument, "color is -2");
}

static void shrink_without_a_live_rank(void) {
  ncclComm_t comms[RANKS], rest[2];
  int excluded = 0;
  join_all(comms, RANKS);
  FAILS(ncclCommShrink(comms[0], &excluded, 1, rest, NULL, 0), ncclInvalidArgument, "itself");
  FAILS(ncclCommShrink(comms[1], &excluded, 1, rest, NULL, 2), ncclInvalidArgument, "shrinkFlags");
  OK(ncclGroupStart());
  EACH(r, 2) OK(ncclCommShrink(comms[r + 1], &excluded, 1, &rest[r], NULL, NCCL_SHRINK_DEFAULT));
  OK(ncclGroupEnd());
  EACH(r, 2) CHECK(has_place(rest[r], r, 2));
}

static void survivor(ncclComm_t comm, int me) {
  int victim = 1, x = me, both[2];
  ncclComm_t rest;
  FAILS(ncclAllReduce(&x, &x, 1, ncclInt, ncclSum, comm, NULL), ncclRemoteError, "rank 1");
  CHECK(state(comm) == ncclRemoteError && strstr(ncclGetLastError(comm), "rank 1"));
  OK(ncclCommShrink(comm, &victim, 1, &rest, NULL, NCCL_SHRINK_ABORT));
  OK(ncclAllGather(&me, both, 1, ncclInt, rest, NULL));
  CHECK(both[0] == 0 && both[1] == 2);
  OK(ncclCommDestroy(rest));
}

/* The ranks are processes, and meet at NCCL_COMM_ID. */
static void a_rank_is_killed(void) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t length = sizeof address;
  int probe = socket(AF_INET, SOCK_STREAM, 0), status, killed = 0;
  CHECK(!bind(probe, (void *)&address, length) && !getsockname(probe, (void *)&address, &length));
  close(probe);
  char place[32];
  sprintf(place, "127.0.0.1:%d", ntohs(address.sin_port));
  setenv("NCCL_COMM_ID", place, 1);
  _Atomic int *joined = mmap(NULL, 4, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  EACH(me, RANKS) {
    if (fork()) continue;
    alarm(60);
    ncclComm_t comm;
    OK(ncclCommInitRank(&comm, RANKS, new_id(), me));
    for (++*joined; *joined < RANKS;) usleep(500);
    if (me == 1) raise(SIGKILL);
    survivor(comm, me);
    OK(ncclCommAbort(comm));
    exit(0);
  }
  while (wait(&status) > 0) CHECK(status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL && ++killed));
  CHECK(killed == 1);
}

static void grow(void) {
  ncclComm_t old[2], grown[RANKS];
  ncclUniqueId id, second;
  join_all(old, 2);
  OK(ncclCommGetUniqueId(old[1], &id));
  FAILS(ncclCommGetUniqueId(old[1], &second), ncclInvalidUsage, "not been used");
  FAILS(ncclCommGrow(old[0], RANKS, NULL, 0, grown, NULL), ncclInvalidArgument, "passes -1");
  FAILS(ncclCommGrow(old[0], 1, NULL, -1, grown, NULL), ncclInvalidArgument, "2 ranks already");
  FAILS(ncclCommGrow(NULL, RANKS, NULL, 2, grown, NULL), ncclInvalidArgument, "uniqueId is NULL");
  FAILS(ncclCommGrow(NULL, RANKS, &id, RANKS, grown, NULL), ncclInvalidArgument, "rank is 3");
  OK(ncclGroupStart());
  OK(ncclCommGrow(old[0], RANKS, NULL, -1, &grown[0], NULL));
  OK(ncclCommGrow(old[1], RANKS, &id, -1, &grown[1], NULL));
  OK(ncclCommGrow(NULL, RANKS, &id, 2, &grown[2], NULL));
  OK(ncclGroupEnd());
  EACH(r, RANKS) CHECK(has_place(grown[r], r, RANKS));
  OK(ncclCommGetUniqueId(old[1], &second));
  EACH(r, 2) OK(ncclCommDestroy(old[r]));
  sum_together(grown);

  /* Rank 0 goes, and a new rank takes its number. These communicators do not block. */
  ncclComm_t again[RANKS];
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  OK(ncclCommAbort(grown[0]));
  OK(ncclCommGetUniqueId(grown[2], &id));
  CHECK(ncclCommGrow(NULL, RANKS, &id, 0, &again[0], &config) == ncclInProgress);
  OK(ncclGroupStart());
  for (int r = 1; r < RANKS; r++) OK(ncclCommGrow(grown[r], RANKS, r == 2 ? &id : NULL, -1, &again[r], &config));
  OK(ncclGroupEnd());
  EACH(r, RANKS) OK(state_after(again[r], ncclInProgress));
  sum_together(again);
}

static void *wait_in_a_sum(void *comm) {
  int x = 1;
  CHECK(ncclAllReduce(&x, &x, 1, ncclInt, ncclSum, comm, NULL) != ncclSuccess);
  return NULL;
}

static void revoke_and_regroup(void) {
  ncclComm_t comms[RANKS], parts[RANKS], rest[2];
  pthread_t thread;
  int x = 0, excluded = 2;
  join_all(comms, RANKS);
  pthread_create(&thread, NULL, wait_in_a_sum, comms[0]);
  usleep(30000);
  FAILS(ncclCommRevoke(comms[0], 1), ncclInvalidArgument, "revokeFlags");
  EACH(r, RANKS) OK(ncclCommRevoke(comms[r], NCCL_REVOKE_DEFAULT));
  pthread_join(thread, NULL);
  EACH(r, RANKS) OK(state(comms[r]));
  FAILS(ncclBcast(&x, 1, ncclInt, 0, comms[0], NULL), ncclInvalidUsage, "revoked");
  FAILS(ncclCommFinalize(comms[0]), ncclInvalidArgument, "revoked");
  FAILS(ncclCommRevoke(comms[0], NCCL_REVOKE_DEFAULT), ncclInvalidArgument, "already");

  OK(ncclGroupStart());
  EACH(r, RANKS) OK(ncclCommSplit(comms[r], 0, -r, &parts[RANKS - 1 - r], NULL));
  OK(ncclGroupEnd());
  EACH(r, RANKS) CHECK(has_place(parts[r], r, RANKS));
  sum_together(parts);
  OK(ncclGroupStart());
  EACH(r, 2) OK(ncclCommShrink(comms[r], &excluded, 1, &rest[r], NULL, NCCL_SHRINK_DEFAULT));
  OK(ncclGroupEnd());
  EACH(r, 2) CHECK(has_place(rest[r], r, 2));
  EACH(r, RANKS) OK(ncclCommDestroy(comms[r]));
}

/* Each rank names itself the root, so each only sends, and neither call has to see the mismatch. */
static void closing_reports_a_last_mismatch(void) {
  EACH(finalizes, 2) {
    ncclComm_t comms[2];
    ncclResult_t calls[2];
    int x = 1;
    join_all(comms, 2);
    EACH(r, 2) calls[r] = ncclBcast(&x, 1, ncclInt, r, comms[r], NULL);
    CHECK(calls[0] == ncclSuccess);
    EACH(r, 2) {
      if (finalizes) FAILS(ncclCommFinalize(comms[r]), ncclInvalidUsage, "differs");
      if (finalizes || calls[r] != ncclSuccess) OK(ncclCommDestroy(comms[r]));
      else FAILS(ncclCommDestroy(comms[r]), ncclInvalidUsage, "differs");
      FAILS(ncclCommDestroy(comms[r]), ncclInvalidArgument, "destroyed");
    }
  }
}

static ncclComm_t kept;

static void send_last_words(void) {
  int words = 77;
  OK(ncclSend(&words, 1, ncclInt, 0, kept, NULL));
}

/* As PyTorch's does, it takes any error for a reason to end the process. */
static void *strict_watchdog(void *unused) {
  for (ncclResult_t now; (now = state(kept)) == ncclSuccess || now == ncclInProgress;) sched_yield();
  abort();
  return unused;
}

static void exit_without_destroying(void) {
  int ids[2], status, words = 0;
  ncclUniqueId id;
  pthread_t thread;
  CHECK(!pipe(ids));
  pid_t child = fork();
  if (!child) {
    alarm(60);
    atexit(send_last_words);
    CHECK(read(ids[0], &id, sizeof id) == sizeof id);
    OK(ncclCommInitRank(&kept, 2, id, 1));
    pthread_create(&thread, NULL, strict_watchdog, NULL);
    exit(0);
  }
  id = new_id();
  CHECK(write(ids[1], &id, sizeof id) == sizeof id);
  OK(ncclCommInitRank(&kept, 2, id, 0));
  CHECK(wait(&status) == child && status == 0);
  wait_for_exit(child);
  OK(state(kept));
  OK(ncclRecv(&words, 1, ncclInt, 1, kept, NULL));
  CHECK(words == 77);
  FAILS(ncclRecv(&words, 1, ncclInt, 1, kept, NULL), ncclRemoteError, "rank 1");
}

static ncclComm_t watched[2];

static void *watchdog(void *delay) {
  ncclComm_t comm;
  while (!(comm = __atomic_load_n(&watched[0], __ATOMIC_ACQUIRE))) usleep(100);
  usleep((size_t)delay);
  CHECK(state(comm) == ncclSuccess || state(comm) == ncclInProgress);
  OK(ncclCommAbort(comm));
  return NULL;
}

/* The delays put the abort before, at and after the start of a call that cannot end. */
static void abort_from_another_thread(void) {
  size_t delays[] = {0, 50, 500, 30000};
  pthread_t thread;
  EACH(i, LENGTH(delays)) {
    watched[0] = NULL;
    pthread_create(&thread, NULL, watchdog, (void *)delays[i]);
    ncclComm_t *place = &watched[0];
    OK(ncclGroupStart());
    OK(ncclCommInitRank(place, 2, new_id(), 0));
    CHECK(ncclGroupEnd() != ncclSuccess && strstr(ncclGetLastError(NULL), "aborted"));
    pthread_join(thread, NULL);

    int x = 1;
    join_all(watched, 2);
    pthread_create(&thread, NULL, watchdog, (void *)delays[i]);
    CHECK(ncclAllReduce(&x, &x, 1, ncclInt, ncclSum, watched[0], NULL) && strstr(ncclGetLastError(NULL), "aborted"));
    pthread_join(thread, NULL);
    FAILS(ncclAllReduce(&x, &x, 1, ncclInt, ncclSum, watched[1], NULL), ncclRemoteError, "rank 0");
    OK(ncclCommAbort(watched[1]));
  }
  watched[0] = NULL;
  pthread_create(&thread, NULL, watchdog, (void *)500000);
  FAILS(ncclCommInitRank(&watched[0], 2, new_id(), 1), ncclRemoteError, "aborted");
  pthread_join(thread, NULL);
}

static void abort_at_rest_still_delivers(void) {
  ncclComm_t comms[2];
  int x = 1, y = 0;
  join_all(comms, 2);
  OK(ncclSend(&x, 1, ncclInt, 1, comms[0], NULL));
  OK(ncclCommAbort(comms[0]));
  usleep(50000);
  OK(ncclRecv(&y, 1, ncclInt, 0, comms[1], NULL));
  CHECK(y == 1);
}

static int shared_segments(void) {
  char line[512];
  int count = 0;
  FILE *maps = fopen("/proc/self/maps", "r");
  while (fgets(line, sizeof line, maps)) count += strstr(line, "memfd:") != NULL;
  fclose(maps);
  return count;
}

static void variables(void) {
  ncclComm_t comms[RANKS];
  ncclUniqueId id;
  int version;
  setenv("NCCL_NTHREADS", "means nothing here", 1);
  EACH(shared, 2) {
    setenv("NCCL_SHM_DISABLE", shared ? "0" : " 1\r", 1);
    join_all(comms, RANKS);
    sum_together(comms);
    CHECK((shared_segments() > 0) == shared);
  }

  /* The order of a sum shows what each collective ran: a tree adds (0 + 1) + 2, and a ring (1 + 2) + 0. */
  setenv("NCCL_ALGO", "Ring;allreduce:Tree", 1);
  EACH(scatters, 2) {
    float in[3][3] = {{1}, {1e8f}, {-1e8f}}, out[3] = {7};
    join_all(comms, 3);
    OK(ncclGroupStart());
    EACH(r, 3) OK((scatters ? ncclReduceScatter : ncclAllReduce)(in[r], out + r, 1, ncclFloat, ncclSum, comms[r], NULL));
    OK(ncclGroupEnd());
    CHECK(out[0] == (scatters ? 1 : 0));
  }
  setenv("NCCL_ALGO", "Rung", 1);
  FAILS(ncclGetUniqueId(&id), ncclInvalidArgument, "NCCL_ALGO: \"rung\"");
  unsetenv("NCCL_ALGO");

  setenv("NCCL_COMM_BLOCKING", "0", 1);
  CHECK(ncclCommInitRank(comms, 1, new_id(), 0) == ncclInProgress);
  OK(state_after(comms[0], ncclInProgress));
  setenv("NCCL_SOCKET_IFNAME", "=no-such-interface", 1);
  CHECK(ncclGetUniqueId(&id) && strstr(ncclGetLastError(NULL), "no-such-interface"));

  CHECK(!ncclGetVersion(&version) && version == 22809);
  setenv("RINGFOLD_NCCL_VERSION", "2.32.3", 1);
  CHECK(!ncclGetVersion(&version) && version == 23203);
}

static void configuration_file_and_log(void) {
  char folder[] = "/tmp/ringfold-XXXXXX", settings[64], log[64], text[4096] = {0};
  CHECK(mkdtemp(folder));
  sprintf(settings, "%s/nccl.conf", folder);
  sprintf(log, "%s/%d.log", folder, getpid());
  FILE *file = fopen(settings, "w");
  fprintf(file, "NCCL_DEBUG=info\nNCCL_DEBUG_FILE=%s/%%p.log\nNCCL_SOCKET_IFNAME=outranked\n", folder);
  fclose(file);
  setenv("NCCL_CONF_FILE", settings, 1);
  ncclComm_t comm;
  join_all(&comm, 1);
  CHECK(ncclGroupEnd() == ncclInvalidUsage);
  CHECK((file = fopen(log, "r")) && fread(text, 1, sizeof text - 1, file));
  CHECK(!remove(settings) && !remove(log) && !remove(folder));
  CHECK(strstr(text, "NCCL version 2.28.9+ringfold") && strstr(text, "joined") && strstr(text, "no group"));
}

/* The library reads its files once, so each case needs a process of its own. */
static void write_settings(const char *text) {
  char path[32];
  int file = memfd_create("settings", 0);
  CHECK(write(file, text, strlen(text)) == (ssize_t)strlen(text));
  sprintf(path, "/dev/fd/%d", file);
  setenv("NCCL_CONF_FILE", path, 1);
  unsetenv("NCCL_SOCKET_IFNAME");
}

static void a_file_in_the_manner_of_a_shell_is_obeyed(void) {
  ncclUniqueId id;
  int version;
  write_settings("export NCCL_SOCKET_IFNAME=\"=from-the-file\" # ours\r\nRINGFOLD_NCCL_VERSION=2.30.1\r\n");
  CHECK(ncclGetUniqueId(&id) && strstr(ncclGetLastError(NULL), "from-the-file"));
  CHECK(!ncclGetVersion(&version) && version == 23001);
}

static void the_environment_outranks_a_file(void) {
  ncclUniqueId id;
  write_settings("NCCL_SOCKET_IFNAME==theirs\nRINGFOLD_SOCKET_IFNAME==ours\n");
  CHECK(ncclGetUniqueId(&id) && strstr(ncclGetLastError(NULL), "ours"));
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  OK(ncclGetUniqueId(&id));
}

static void a_bad_value_names_its_line(void) {
  ncclUniqueId id;
  write_settings("NCCL_SOCKET_IFNAME=lo\n\nRINGFOLD_SOCKETS=many\n");
  FAILS(ncclGetUniqueId(&id), ncclInvalidArgument, "line 3: RINGFOLD_SOCKETS");
}

static void a_bad_line_is_named(void) {
  ncclUniqueId id;
  write_settings("NCCL_SOCKET_IFNAME=lo\nNCCL_SHM_DISABLE 1\n");
  FAILS(ncclGetUniqueId(&id), ncclInvalidArgument, "line 2: expected NAME=value");
}

static void set_key(const char *key) {
  ncclEncryptionConfig_t config = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
  config.mode = key ? NCCL_ENCRYPTION_MODE_PSK : NCCL_ENCRYPTION_MODE_NONE;
  config.psk = key;
  OK(ncclSetEncryption(&config));
}

/* Two ranks join, each after its own call of ncclSetEncryption. */
static ncclResult_t join_with_keys(const char *first, const char *second) {
  ncclComm_t comms[2];
  set_key(first);
  ncclUniqueId id = new_id();
  OK(ncclGroupStart());
  OK(ncclCommInitRank(&comms[0], 2, id, 0));
  set_key(second);
  OK(ncclCommInitRank(&comms[1], 2, id, 1));
  return ncclGroupEnd();
}

static void encryption(void) {
  const char *key = "0123456789abcdef0123456789abcdef", *other = "0123456789abcdef0123456789abcde\xff";
  ncclEncryptionConfig_t config = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
  FAILS(ncclSetEncryption(NULL), ncclInvalidArgument, "config is NULL");
  config.mode = NCCL_ENCRYPTION_MODE_PSK;
  FAILS(ncclSetEncryption(&config), ncclInvalidArgument, "config.psk is NULL");
  config.psk = "short";
  FAILS(ncclSetEncryption(&config), ncclInvalidArgument, "at least 32");
  config.mode = 2;
  FAILS(ncclSetEncryption(&config), ncclInvalidArgument, "config.mode is 2");

  OK(join_with_keys(key, key));
  OK(join_with_keys(NULL, NULL));
  FAILS(join_with_keys(key, other), ncclSystemError, "another secret");
  FAILS(join_with_keys(key, NULL), ncclInvalidArgument, "made with a token");
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      ALONE(one_thread_drives_all_ranks), ALONE(non_blocking),
      ALONE(configs_of_any_version),      ON_RANKS(split),
      ALONE(shrink_without_a_live_rank),  ALONE(a_rank_is_killed),
      ALONE(abort_from_another_thread),   ALONE(abort_at_rest_still_delivers),
      ALONE(variables),                   ALONE(configuration_file_and_log),
      ALONE(exit_without_destroying),     ALONE(a_failed_init_ends_its_group),
      ALONE(a_bad_value_names_its_line),  ALONE(a_file_in_the_manner_of_a_shell_is_obeyed),
      ALONE(a_bad_line_is_named),         ALONE(the_environment_outranks_a_file),
      ALONE(encryption),                  ALONE(closing_reports_a_last_mismatch),
      ALONE(grow),                        ALONE(revoke_and_regroup),
  };
  return run(tests, LENGTH(tests), NULL, argc > 1 ? argv[1] : NULL);
}
