// Small kernels that use no queue.

// Copies a part of a long program to device memory. A graph keeps its own copy of a kernel's argument,
// so this needs no host buffer that outlives the call.
KERNEL upload(ARGUMENT Upload part) {
    for (u32 i = threadIdx.x; i < part.word_count; i += blockDim.x) ((u64*)part.target)[i] = part.words[i];
}

// The self-test at join. It sets the second of two pinned words, and spins until the host sets the first.
// It then sets the third. After some seconds it gives up.
KERNEL self_test(u64 words) {
    u32 polls = 1 << 23;
    store_relaxed(words + 4, 1);
#pragma unroll 1
    while (!load_relaxed(words) && --polls) {}
    if (polls) store_relaxed(words + 8, 1);
}

// Copies as many words of `BYTES` as the alignment allows, after `done` bytes. Returns the bytes now done.
template <int BYTES> INLINE u64 copy_words(u64 from, u64 to, u64 bytes, u64 done) {
    if ((from | to) % BYTES) return done;
#pragma unroll 1
    for (u64 at = done / BYTES + blockIdx.x * blockDim.x + threadIdx.x; at < bytes / BYTES; at += gridDim.x * blockDim.x) {
        Word<BYTES>::store(to + at * BYTES, Word<BYTES>::load(from + at * BYTES));
    }
    return bytes / BYTES * BYTES;
}

// Many unrelated copies, one for each row of the grid.
KERNEL copy_many(ARGUMENT Copies copies) {
    u64 from = copies.from[blockIdx.y];
    u64 to = copies.to[blockIdx.y];
    u64 bytes = copies.bytes[blockIdx.y];
    u64 done = copy_words<16>(from, to, bytes, 0);
    done = copy_words<4>(from, to, bytes, done);
    copy_words<1>(from, to, bytes, done);
}
