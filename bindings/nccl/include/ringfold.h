/* What Ringfold's libnccl.so.2 has beyond NCCL. It goes with Ringfold's nccl.h or with NVIDIA's. */
#ifndef RINGFOLD_H_
#define RINGFOLD_H_

#include <nccl.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Joins the ranks that `ringfold run`, torchrun, mpirun or srun started. With no launcher the program is
 * the only rank. `config` may be NULL. */
ncclResult_t ringfoldCommInitFromEnv(ncclComm_t *comm, ncclConfig_t *config);

/* Returns once every rank has called it. It does not wait for work on a stream. */
ncclResult_t ringfoldBarrier(ncclComm_t comm);

/* All-gather with counts[r] elements from rank r, laid end to end. Every rank passes the same counts, and
 * in a group keeps the array until the group has ended. */
ncclResult_t ringfoldAllGatherv(const void *send, void *recv, const size_t *counts, ncclDataType_t type,
                                ncclComm_t comm, cudaStream_t stream);

typedef enum { ringfoldAnd, ringfoldOr, ringfoldXor } ringfoldBitwise_t;

/* An operator for any integer type. ncclRedOpDestroy frees it. */
ncclResult_t ringfoldRedOpCreateBitwise(ncclRedOp_t *op, ringfoldBitwise_t kind, ncclComm_t comm);

/* Sets left[i] = left[i] op right[i] for `count` elements. It must be associative, and must neither throw,
 * jump out, nor call this library. */
typedef void (*ringfoldHostReducer_t)(void *left, const void *right, size_t count, void *context);

/* An operator for host memory of one type. Unless it is `commutative`, it is folded in rank order.
 * ncclRedOpDestroy frees it. */
ncclResult_t ringfoldRedOpCreateHost(ncclRedOp_t *op, ringfoldHostReducer_t function, void *context,
                                     ncclDataType_t type, int commutative, ncclComm_t comm);

#ifdef __cplusplus
}
#endif
#endif
