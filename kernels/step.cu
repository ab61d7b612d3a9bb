// What every kernel shares: the arguments of one step, and the headers that guard it.
// The structs mirror those in src/cuda/launch.rs and src/cuda/watchdog.rs.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE __device__ __forceinline__
// Left to itself, the assembler spills registers to fit more blocks on a multiprocessor.
#define KERNEL extern "C" __global__ void __launch_bounds__(256, 2)
#if __CUDA_ARCH__ >= 700
#define ARGUMENT const __grid_constant__
#else
#define ARGUMENT const
#endif

// The most sources, and the most sinks, of one launch.
constexpr int FAN = 8;

// As in `link::Header`: the call at which the sequence first wraps.
constexpr u32 FIRST_WRAP = 1000;

// It stands just before the payload in a slot.
struct Header {
    u32 sequence;
    u32 place;
    u64 signature[2];
};

// Pinned memory in which a rank's kernels and its host tell each other of a failure.
struct ControlBlock {
    u32 failed;
    u32 peer;
    u64 number;
    Header ours;
    Header theirs;
};

struct Step {
    u64 sources[FAN];
    u64 sinks[FAN];
    u32 peers[FAN];      // who sent each source
    u64 signature[2];
    u64 number;          // the call's number as the host counts, which is without replays
    const u32* replays;  // how many captured calls have run on these queues
    ControlBlock* board;        // null if the step involves no other rank
    u64 factors[FAN];    // for each source, the bits of an element or its address
    u32 place;
    u32 count;           // elements; for a copy, bytes
    u32 source_count;
    u32 sink_count;
    u32 alignment;       // of all sources and sinks, up to 16
    u32 divisor;         // of the result; 0 for none
    u32 wide_result;     // whether the sinks hold accumulators, not elements
    // Sets of sources and sinks, one bit for each.
    u32 received;        // sources that have a header to check
    u32 wide;            // sources that hold accumulators
    u32 scaled;          // sources to multiply by their factors
    u32 indirect;        // sources whose factors are given by address
    u32 sent;            // sinks that need a header
    u32 skipped;         // sinks whose payload gets there some other way
    u32 unused;
};

INLINE bool has(u32 set, u32 member) { return set >> member & 1; }
INLINE u32 first_index() { return blockIdx.x * blockDim.x + threadIdx.x; }
INLINE u32 stride() { return gridDim.x * blockDim.x; }
INLINE Header* header_of(u64 payload) { return (Header*)payload - 1; }

// Whether nothing has failed and every message is the expected one. Block 0 reports what it finds,
// and heads the outgoing messages: after a failure, with a signature that no call has.
INLINE bool exchange_headers(const Step& step) {
    Header ours = {(u32)step.number - FIRST_WRAP + *step.replays, step.place, {step.signature[0], step.signature[1]}};
    volatile u32* failed = &step.board->failed;
    bool good = !*failed;
#pragma unroll 1
    for (u32 i = 0; good && i < step.source_count; i++) {
        if (!has(step.received, i)) continue;
        Header theirs = *header_of(step.sources[i]);
        good = theirs.sequence == ours.sequence && theirs.place == ours.place &&
               theirs.signature[0] == ours.signature[0] && theirs.signature[1] == ours.signature[1];
        if (!good && blockIdx.x == 0) {
            step.board->peer = step.peers[i];
            step.board->number = step.number;
            step.board->ours = ours;
            step.board->theirs = theirs;
            __threadfence_system();
            *failed = 1;
        }
    }
    if (blockIdx.x == 0) {
        if (!good) ours.signature[0] = ~0ull;
#pragma unroll 1
        for (u32 i = 0; i < step.sink_count; i++) {
            if (has(step.sent, i)) *header_of(step.sinks[i]) = ours;
        }
    }
    return good;
}

// Whether this block may touch the payload. All its threads must ask.
INLINE bool admit(const Step& step) {
    __shared__ bool good;
    if (!step.board) return true;
    if (threadIdx.x == 0) good = exchange_headers(step);
    __syncthreads();
    return good;
}

// What one instruction loads or stores.
template <int BYTES> struct Word;
template <> struct Word<1> { typedef u8 Type; };
template <> struct Word<2> { typedef u16 Type; };
template <> struct Word<4> { typedef u32 Type; };
template <> struct Word<8> { typedef u64 Type; };
template <> struct Word<16> { typedef uint4 Type; };
