/* A client in the manner of nccl-tests. It includes only NCCL's headers and expects CUDA's to come with them.
 * It holds a kernel for the device API, and uses the host's calls when that API is refused. */
#include <nccl.h>
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 0)
#include <nccl_device.h>
#endif
#include <cstdio>

#ifdef __CUDACC__
static_assert(sizeof(half) == 2 && sizeof(__nv_bfloat16) == 2 && sizeof(__nv_fp8_e4m3) == 1, "CUDA's types");

__global__ void pass_on(ncclWindow_t window, ncclDevComm devComm) {
  ncclLsaBarrierSession<ncclCoopCta> barrier{ncclCoopCta(), devComm, ncclTeamTagLsa(), blockIdx.x};
  const int next = (devComm.rank + 1) % devComm.nRanks;
  *static_cast<int *>(ncclGetLsaPointer(window, 0, next)) = devComm.rank;
  barrier.sync(ncclCoopCta(), cuda::memory_order_release);
  ncclGin gin{devComm, 0};
  gin.put(ncclTeamWorld(devComm), next, window, 4, window, 0, 4, ncclGin_SignalInc{0});
  gin.waitSignal(ncclCoopCta(), 0, 1);
}
#endif

int main() {
  ncclUniqueId id;
  ncclComm_t comm;
  int version = 0;
  if (ncclGetVersion(&version) || ncclGetUniqueId(&id) || ncclCommInitRank(&comm, 1, id, 0)) return 1;
  /* FindNCCL.cmake refuses a library whose version is not that of its header. */
  if (version != NCCL_VERSION_CODE) return 2;

  ncclDevCommRequirements requirements = {};
  requirements.lsaBarrierCount = 1;
  ncclDevComm devComm;
  if (ncclDevCommCreate(comm, &requirements, &devComm) != ncclInvalidUsage) return 3;

  const int input[2] = {3, 4};
  int output[2] = {};
  if (ncclAllReduce(input, output, 2, ncclInt, ncclSum, comm, nullptr) || ncclCommDestroy(comm)) return 4;
  std::printf("NCCL %d gives %d %d\n", version, output[0], output[1]);
}
