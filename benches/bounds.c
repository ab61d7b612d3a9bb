/* What two cores of this machine can do with no library at all. Linux only.
 *
 *     cc -O3 -march=native -pthread benches/bounds.c -o bounds && ./bounds
 *
 * Two threads, each bound to a core, do the least that a call between two ranks must do. Each row is timed in many
 * short batches, and the 10th, 50th and 90th percentiles are printed, because a virtual machine's cores may move. */
#define _GNU_SOURCE
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>

enum { BATCHES = 100, LINES = 32, TILE = 256 << 10, LONGEST = 32 << 20 };

/* Flags go round many cache lines, so that a thread never writes the line that its peer is still reading. */
static struct { _Alignas(128) atomic_long number; } flags[2][LINES];
static _Alignas(4096) unsigned tiles[2][TILE / sizeof(unsigned)];
static char *inputs[2], *outputs[2];
static int sockets[2];
static _Thread_local long me, meetings;

static void require(int holds, const char *what) {
  if (holds) return;
  perror(what);
  exit(1);
}

/* Each thread writes a flag, and waits for the other's. */
static void meet(void) {
  long number = ++meetings;
  atomic_store_explicit(&flags[me][number % LINES].number, number, memory_order_release);
  while (atomic_load_explicit(&flags[!me][number % LINES].number, memory_order_acquire) != number) {}
}

/* Each thread changes the tile that the other has just changed, so every cache line passes between the cores. */
static void swap_tiles(void) {
  unsigned *tile = tiles[(me + meetings) % 2];
  for (size_t at = 0; at < TILE / sizeof *tile; at++) tile[at]++;
  meet();
}

static void copy(void) { memcpy(outputs[me], inputs[me], LONGEST); }

/* Each thread sends 8 bytes, and polls for the other's. */
static void exchange_packets(void) {
  char bytes[8] = {0};
  require(send(sockets[me], bytes, sizeof bytes, 0) == sizeof bytes, "send");
  while (recv(sockets[me], bytes, sizeof bytes, MSG_DONTWAIT) < 0) {}
}

static const struct {
  const char *name;
  void (*call)(void);
  int calls;
} ROWS[] = {
    {"exchange a flag", meet, 10000},
    {"swap 256 KiB between the caches", swap_tiles, 200},
    {"copy 32 MiB on each core", copy, 2},
    {"exchange 8 B over TCP on loopback", exchange_packets, 400},
};
enum { ROW_COUNT = sizeof ROWS / sizeof *ROWS };
static double times[ROW_COUNT][BATCHES];

static double microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e6 + now.tv_nsec * 1e-3;
}

static void bind_to_core(void) {
  cpu_set_t allowed, mine;
  require(!sched_getaffinity(0, sizeof allowed, &allowed) && CPU_COUNT(&allowed) > 1, "two cores are needed");
  int core = 0;
  for (long skip = me; !CPU_ISSET(core, &allowed) || skip--;) core++;
  CPU_ZERO(&mine);
  CPU_SET(core, &mine);
  require(!sched_setaffinity(0, sizeof mine, &mine), "sched_setaffinity");
}

static void *run(void *rank) {
  me = (long)rank;
  bind_to_core();
  require((inputs[me] = malloc(LONGEST)) && (outputs[me] = malloc(LONGEST)), "malloc");
  memset(inputs[me], 1, LONGEST);
  for (int batch = 0; batch < BATCHES; batch++)
    for (int row = 0; row < ROW_COUNT; row++) {
      meet();
      double start = microseconds();
      for (int call = 0; call < ROWS[row].calls; call++) ROWS[row].call();
      if (me == 0) times[row][batch] = (microseconds() - start) / ROWS[row].calls;
    }
  return NULL;
}

static void connect_sockets(void) {
  struct sockaddr_in loopback = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  struct sockaddr *address = (struct sockaddr *)&loopback;
  socklen_t length = sizeof loopback;
  int listener = socket(AF_INET, SOCK_STREAM, 0), yes = 1;
  require(!bind(listener, address, length) && !listen(listener, 1) && !getsockname(listener, address, &length), "listen");
  sockets[0] = socket(AF_INET, SOCK_STREAM, 0);
  require(!connect(sockets[0], address, length) && (sockets[1] = accept(listener, NULL, NULL)) >= 0, "connect");
  for (int end = 0; end < 2; end++) setsockopt(sockets[end], IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

int main(void) {
  connect_sockets();
  pthread_t other;
  require(!pthread_create(&other, NULL, run, (void *)1), "pthread_create");
  run(0);
  pthread_join(other, NULL);
  printf("%-36s%10s%10s%10s\n", "microseconds", "10%", "50%", "90%");
  for (int row = 0; row < ROW_COUNT; row++) {
    double *sorted = times[row];
    qsort(sorted, BATCHES, sizeof *sorted, ascending);
    printf("%-36s%10.3f%10.3f%10.3f\n", ROWS[row].name, sorted[BATCHES / 10], sorted[BATCHES / 2], sorted[BATCHES * 9 / 10]);
  }
}
