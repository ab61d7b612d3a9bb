// Loads, stores and fences. The records and constants that these files use are declared in build.rs.

#define INLINE __device__ __forceinline__
#define KERNEL extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1)

// Before sm_70, volatile accesses and `membar` stand in for the memory model's orderings.
#if __CUDA_ARCH__ >= 700
#define ARGUMENT const __grid_constant__
#define RELAXED "relaxed.sys.global"
#else
#define ARGUMENT const
#define RELAXED "volatile.global"
#endif

// Words that another GPU or the host reads or writes while the kernel runs.

INLINE u32 load_relaxed(u64 address) {
    u32 word;
    asm volatile("ld." RELAXED ".u32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
    return word;
}

INLINE void store_relaxed(u64 address, u32 word) {
    asm volatile("st." RELAXED ".u32 [%0], %1;" ::"l"(address), "r"(word) : "memory");
}

// A line is 16 bytes: two words of 8 bytes, each with 4 bytes of data and a flag. An access of 8 bytes is
// indivisible on every path, so a reader that sees the flag also sees the data, and no fence is needed.

INLINE void store_line(u64 address, u32 first, u32 second, u32 flag) {
    u64 high = (u64)flag << 32;
    asm volatile("st." RELAXED ".v2.u64 [%0], {%1, %2};" ::"l"(address), "l"(high | first), "l"(high | second) : "memory");
}

// Returns whether both words have the flag.
INLINE bool load_line(u64 address, u32& first, u32& second, u32 flag) {
    u64 a, b;
    asm volatile("ld." RELAXED ".v2.u64 {%0, %1}, [%2];" : "=l"(a), "=l"(b) : "l"(address) : "memory");
    first = a;
    second = b;
    return (a >> 32 == flag) & (b >> 32 == flag);
}

// `RELEASE` makes all that the block accessed before its last barrier happen before this thread's later stores.
// `ACQUIRE` reads the 32-bit word that such a store wrote, and makes that store happen before all that the reader's
// block accesses after its next barrier. An acquiring load is much cheaper than a fence, which would also wait for
// the block's own stores. The scope is "sys" or "gpu". The name goes into the PTX as a comment, by which tests find
// the instruction.
#if __CUDA_ARCH__ >= 700
#define RELEASE(scope, name) asm volatile("fence.acq_rel." scope "; // order:" name ::: "memory")
#define ACQUIRE(scope, name, word, address) \
    asm volatile("ld.acquire." scope ".global.u32 %0, [%1]; // order:" name : "=r"(word) : "l"(address) : "memory")
#else
#define RELEASE(scope, name) __threadfence_system()
#define ACQUIRE(scope, name, word, address) (word = load_relaxed(address), __threadfence_system())
#endif

// What one instruction loads or stores of a payload, in global or shared memory.
template <class T> struct Scalar {
    typedef T Type;
    static INLINE T load(u64 address) { return *(const T*)address; }
    static INLINE void store(u64 address, T word) { *(T*)address = word; }
};

template <int BYTES> struct Word;
template <> struct Word<1> : Scalar<u8> {};
template <> struct Word<2> : Scalar<u16> {};
template <> struct Word<4> : Scalar<u32> {};
template <> struct Word<8> : Scalar<u64> {};

// In assembly, because the compiler would split the store into four.
template <> struct Word<16> {
    typedef uint4 Type;
    static INLINE uint4 load(u64 address) {
        uint4 word;
        asm volatile("ld.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w) : "l"(address));
        return word;
    }
    static INLINE void store(u64 address, uint4 word) {
        asm volatile("st.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w));
    }
};
