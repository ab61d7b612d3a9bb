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

/* 16-bit integers, for any call that takes an ncclDataType_t. */
#define ringfoldInt16 ((ncclDataType_t)100)
#define ringfoldUint16 ((ncclDataType_t)101)

/* Collectives with uneven parts. A list of counts has one entry for each rank, and the parts lie end to end
 * in rank order. A buffer with no elements may be NULL. But where all ranks have GPUs, a rank whose buffers are
 * all empty and NULL takes the call to be on GPU memory, so in a call on host memory it passes any host pointer. */

/* Every rank gets counts[r] elements from rank r. Every rank passes the same counts. */
ncclResult_t ringfoldAllGatherv(const void *send, void *recv, const size_t *counts, ncclDataType_t type,
                                ncclComm_t comm, cudaStream_t stream);

/* Rank r gets the reduction of all ranks' parts r, of counts[r] elements. Every rank passes the same counts. */
ncclResult_t ringfoldReduceScatterv(const void *send, void *recv, const size_t *counts, ncclDataType_t type,
                                    ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream);

/* Each rank sends its `count` elements to the root. Only the root needs `recv` and `counts`. */
ncclResult_t ringfoldGatherv(const void *send, size_t count, void *recv, const size_t *counts,
                             ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream);

/* Each rank receives its `count` elements from the root. Only the root needs `send` and `counts`. */
ncclResult_t ringfoldScatterv(const void *send, const size_t *counts, void *recv, size_t count,
                              ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream);

/* sendCounts[r] elements go to rank r, and recvCounts[r] come from it. It has no form in place. */
ncclResult_t ringfoldAlltoAllv(const void *send, const size_t *sendCounts, void *recv, const size_t *recvCounts,
                               ncclDataType_t type, ncclComm_t comm, cudaStream_t stream);

typedef enum { ringfoldAnd, ringfoldOr, ringfoldXor } ringfoldBitwise_t;

/* An operator for any integer type. ncclRedOpDestroy frees it. */
ncclResult_t ringfoldRedOpCreateBitwise(ncclRedOp_t *op, ringfoldBitwise_t kind, ncclComm_t comm);

/* Sets left[i] = left[i] op right[i] for `count` elements or records. It must be associative, and must
 * neither throw, jump out, nor call this library. Several threads may call it at once. Both arrays are
 * aligned to 16 bytes. */
typedef void (*ringfoldHostReducer_t)(void *left, const void *right, size_t count, void *context);

/* An operator for host memory that combines single elements of one type. A buffer may be cut between any two
 * elements, so for structs use ringfoldRedOpCreateRecord. Unless the operator is `commutative`, the ranks'
 * inputs are combined in rank order. ncclRedOpDestroy frees it. */
ncclResult_t ringfoldRedOpCreateHost(ncclRedOp_t *op, ringfoldHostReducer_t function, void *context,
                                     ncclDataType_t type, int commutative, ncclComm_t comm);

/* An operator for host memory that combines records of `size` bytes, from 1 to 4096. The function always gets
 * whole records, and its `count` is in records. A call with this operator gives its counts in any type, such as
 * ncclChar, and each count must make a whole number of records. */
ncclResult_t ringfoldRedOpCreateRecord(ncclRedOp_t *op, ringfoldHostReducer_t function, void *context,
                                       size_t size, int commutative, ncclComm_t comm);

#ifdef __cplusplus
}
#endif
#endif
