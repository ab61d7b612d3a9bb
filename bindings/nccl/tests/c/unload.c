/* Loads the library as XGBoost does, and unloads it while a thread of the library's is running. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <stddef.h>

int main(int argc, char **argv) {
  char id[128];
  void *library = dlopen(argv[argc - 1], RTLD_NOW);
  assert(library);
  int (*get_unique_id)(void *) = dlsym(library, "ncclGetUniqueId");
  assert(get_unique_id(id) == 0 && dlclose(library) == 0);
  /* It was opened by another name, so only its SONAME can match. */
  assert(dlopen("libnccl.so.2", RTLD_NOW | RTLD_NOLOAD) == library);
}
