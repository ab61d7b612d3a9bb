// Kernels that only move bytes. They follow step.cu.

// Copies the words `from..to` of the step's one source to its sinks.
template <int BYTES> INLINE void copy_words(const Step& step, u32 from, u32 to) {
    typedef typename Word<BYTES>::Type W;
#pragma unroll 1
    for (u32 at = from + first_index(); at < to; at += stride()) {
        W word = ((const W*)step.sources[0])[at];
#pragma unroll 1
        for (u32 i = 0; i < step.sink_count; i++) {
            if (!has(step.skipped, i)) ((W*)step.sinks[i])[at] = word;
        }
    }
}

KERNEL copy(ARGUMENT Step step) {
    if (!admit(step)) return;
    u32 word = step.alignment == 8 ? 4 : step.alignment;
    if (word == 16) copy_words<16>(step, 0, step.count / 16);
    if (word == 4) copy_words<4>(step, 0, step.count / 4);
    if (word == 2) copy_words<2>(step, 0, step.count / 2);
    copy_words<1>(step, word == 1 ? 0 : step.count & -word, step.count);
}

// Ends a captured call. Its arguments are frozen, so it is counted here and not on the host.
KERNEL count_replay(u32* replays) { ++*replays; }

struct Piece {
    u64 from;
    u64 to;
    u64 bytes;
};

struct Pieces {
    Piece at[128];
};

template <int BYTES> INLINE u64 copy_piece(const Piece& piece, u64 done) {
    typedef typename Word<BYTES>::Type W;
    if ((piece.from | piece.to) % BYTES) return done;
#pragma unroll 1
    for (u64 at = done / BYTES + first_index(); at < piece.bytes / BYTES; at += stride()) {
        ((W*)piece.to)[at] = ((const W*)piece.from)[at];
    }
    return piece.bytes / BYTES * BYTES;
}

// Many unrelated copies: one for each row of the grid, in the widest words that it allows.
KERNEL copy_pieces(ARGUMENT Pieces pieces) {
    Piece piece = pieces.at[blockIdx.y];
    copy_piece<1>(piece, copy_piece<4>(piece, copy_piece<16>(piece, 0)));
}
