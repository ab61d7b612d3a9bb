/* NCCL 2.28's device API, which Ringfold does not support.
 *
 * Programs that see version 2.28 in nccl.h include this header, and build kernels that they launch only if
 * ncclDevCommCreate succeeds. Here that call always fails with ncclInvalidUsage. The declarations below let
 * such programs compile, and a kernel that is launched anyway traps. */
#ifndef NCCL_DEVICE_H_
#define NCCL_DEVICE_H_

#include "nccl.h"

#ifndef __cplusplus
#include <stdbool.h>
#endif

typedef struct ncclTeam {
  int nRanks, rank, stride;
} ncclTeam_t;

typedef struct ncclLsaBarrierHandle {
  uint32_t bufHandle;
  int nBarriers;
} ncclLsaBarrierHandle_t;

typedef struct ncclDevCommRequirements {
  struct ncclDevResourceRequirements *resourceRequirementsList;
  struct ncclTeamRequirements *teamRequirementsList;
  bool lsaMultimem;
  int barrierCount, lsaBarrierCount, railGinBarrierCount;
  int lsaLLA2ABlockCount, lsaLLA2ASlotCount;
  bool ginForceEnable;
  int ginContextCount, ginSignalCount, ginCounterCount;
} ncclDevCommRequirements_t;

typedef struct ncclDevComm {
  int rank, nRanks, lsaRank, lsaSize;
  ncclLsaBarrierHandle_t lsaBarrier;
} ncclDevComm_t;

#ifdef __cplusplus
extern "C" {
#endif

/* Both fail with ncclInvalidUsage. */
ncclResult_t ncclDevCommCreate(ncclComm_t comm, const ncclDevCommRequirements_t *requirements,
                               ncclDevComm_t *devComm);
ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const ncclDevComm_t *devComm);

/* All ranks of the communicator. */
ncclTeam_t ncclTeamWorld(ncclComm_t comm);
int ncclTeamRankToWorld(ncclComm_t comm, ncclTeam_t team, int rank);
/* An empty team. */
ncclTeam_t ncclTeamLsa(ncclComm_t comm);
ncclTeam_t ncclTeamRail(ncclComm_t comm);

#ifdef __cplusplus
}
#endif

#ifdef __CUDACC__
#include <cuda/atomic>

/* Stops the kernel. The result type lets it stand as the body of any function. */
template <typename T> __device__ T ringfoldTrap() {
  __trap();
  return T();
}

#define RINGFOLD_UNSUPPORTED(Result, name) \
  template <typename... Arguments> __device__ Result name(Arguments...) { return ringfoldTrap<Result>(); }
#define RINGFOLD_UNSUPPORTED_CONSTRUCTOR(Class) \
  template <typename... Arguments> __device__ Class(Arguments...) { __trap(); }

struct ncclCoopThread {};
struct ncclCoopWarp {};
struct ncclCoopCta {};
struct ncclTeamTagWorld {};
struct ncclTeamTagLsa {};
struct ncclTeamTagRail {};

__device__ inline ncclTeam ncclTeamWorld(const ncclDevComm &) { return ringfoldTrap<ncclTeam>(); }
__device__ inline ncclTeam ncclTeamLsa(const ncclDevComm &) { return ringfoldTrap<ncclTeam>(); }
__device__ inline ncclTeam ncclTeamRail(const ncclDevComm &) { return ringfoldTrap<ncclTeam>(); }

RINGFOLD_UNSUPPORTED(void *, ncclGetLocalPointer)
RINGFOLD_UNSUPPORTED(void *, ncclGetLsaPointer)
RINGFOLD_UNSUPPORTED(void *, ncclGetPeerPointer)
RINGFOLD_UNSUPPORTED(void *, ncclGetMultimemPointer)
RINGFOLD_UNSUPPORTED(void *, ncclGetLsaMultimemPointer)

template <typename Coop> struct ncclLsaBarrierSession {
  RINGFOLD_UNSUPPORTED_CONSTRUCTOR(ncclLsaBarrierSession)
  RINGFOLD_UNSUPPORTED(void, arrive)
  RINGFOLD_UNSUPPORTED(void, wait)
  RINGFOLD_UNSUPPORTED(void, sync)
};

template <typename Coop> struct ncclGinBarrierSession {
  RINGFOLD_UNSUPPORTED_CONSTRUCTOR(ncclGinBarrierSession)
  RINGFOLD_UNSUPPORTED(void, sync)
};

template <typename Coop> struct ncclBarrierSession {
  RINGFOLD_UNSUPPORTED_CONSTRUCTOR(ncclBarrierSession)
  RINGFOLD_UNSUPPORTED(void, sync)
};

enum class ncclGinFenceLevel { Relaxed };
struct ncclGin_None {};
struct ncclGin_SignalInc { uint32_t signal; };
struct ncclGin_SignalAdd { uint32_t signal; uint64_t value; };
struct ncclGin_CounterInc { uint32_t counter; };

struct ncclGin {
  RINGFOLD_UNSUPPORTED_CONSTRUCTOR(ncclGin)
  RINGFOLD_UNSUPPORTED(void, put)
  RINGFOLD_UNSUPPORTED(void, putValue)
  RINGFOLD_UNSUPPORTED(void, signal)
  RINGFOLD_UNSUPPORTED(void, flush)
  RINGFOLD_UNSUPPORTED(uint64_t, readSignal)
  RINGFOLD_UNSUPPORTED(void, waitSignal)
  RINGFOLD_UNSUPPORTED(void, resetSignal)
  RINGFOLD_UNSUPPORTED(uint64_t, readCounter)
  RINGFOLD_UNSUPPORTED(void, waitCounter)
  RINGFOLD_UNSUPPORTED(void, resetCounter)
};

#undef RINGFOLD_UNSUPPORTED
#undef RINGFOLD_UNSUPPORTED_CONSTRUCTOR
#endif
#endif
