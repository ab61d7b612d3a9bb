// Reduces up to eight sources into up to eight sinks in one pass. It follows arithmetic.cu and a
// definition of `A`, the arithmetic to use.

typedef A::Element Element;
typedef A::Value Value;

// Whether partial results are stored wider than elements.
constexpr bool WIDENS = sizeof(Value) > sizeof(Element);
// The elements in 16 bytes.
constexpr int LANES = 16 % sizeof(Element) == 0 ? 16 / sizeof(Element) : 1;

// `N` neighbouring values, and the same as the widest words that an address of `ALIGNMENT` allows.
template <class T, int N, int ALIGNMENT> union Pack {
    static constexpr int BYTES = N * sizeof(T);
    static constexpr int WORD = (BYTES | ALIGNMENT) & -(BYTES | ALIGNMENT);
    typedef typename Word<WORD>::Type W;

    T at[N];
    W words[BYTES / WORD];

    INLINE Pack() {}
    INLINE void load(u64 array, u32 index) {
        for (int i = 0; i < BYTES / WORD; i++) words[i] = ((const W*)(array + (u64)index * BYTES))[i];
    }
    INLINE void store_to_sinks(const Step& step, u32 index) const {
#pragma unroll 1
        for (u32 sink = 0; sink < step.sink_count; sink++) {
            for (int i = 0; i < BYTES / WORD; i++) ((W*)(step.sinks[sink] + (u64)index * BYTES))[i] = words[i];
        }
    }
};

// One thread's work on `N` elements. `B` is `A`, as a parameter so that it need not have what is not used.
template <class B, int N, int ALIGNMENT> struct Lanes {
    typedef Pack<Element, N, ALIGNMENT> Elements;
    typedef Pack<Value, N, (WIDENS && ALIGNMENT < 4 ? 4 : ALIGNMENT)> Accumulators;

    Value at[N];

    INLINE void load(const Step& step, u32 source, u32 index) {
        if (WIDENS && has(step.wide, source)) {
            Accumulators pack;
            pack.load(step.sources[source], index);
            for (int i = 0; i < N; i++) at[i] = pack.at[i];
        } else {
            Elements pack;
            pack.load(step.sources[source], index);
            for (int i = 0; i < N; i++) at[i] = B::widen(pack.at[i]);
        }
        if constexpr (B::SCALES) {
            if (has(step.scaled, source)) {
                Pack<Element, 1, 8> factor;
                factor.words[0] = step.factors[source];
                if (has(step.indirect, source)) factor.load(step.factors[source], 0);
                for (int i = 0; i < N; i++) at[i] = B::multiply(at[i], B::widen(factor.at[0]));
            }
        }
    }

    INLINE void store(const Step& step, u32 index) {
        if constexpr (B::SCALES) {
            if (step.divisor) {
#pragma unroll
                for (int i = 0; i < N; i++) at[i] = B::divide(at[i], step.divisor);
            }
        }
        if (WIDENS && step.wide_result) {
            Accumulators pack;
            for (int i = 0; i < N; i++) pack.at[i] = at[i];
            pack.store_to_sinks(step, index);
        } else {
            Elements pack;
            for (int i = 0; i < N; i++) pack.at[i] = B::narrow(at[i]);
            pack.store_to_sinks(step, index);
        }
    }

    // One binary digit of the count of sources. If it is set, a subtree of that size is waiting, and
    // joins this one on the left. Otherwise this one waits in its place, unless nothing more will come.
    INLINE bool carry(bool digit, bool last, Lanes& waiting) {
        if (digit) {
            for (int i = 0; i < N; i++) at[i] = B::combine(waiting.at[i], at[i]);
        } else if (!last) {
            waiting = *this;
        }
        return digit || last;
    }

    // Reduces the packs `from..to`. Subtrees merge as a binary counter carries, which is the same tree as
    // splitting the sources at the largest power of two.
    static INLINE void fold(const Step& step, u32 from, u32 to) {
#pragma unroll 1
        for (u32 index = from + first_index(); index < to; index += stride()) {
            Lanes value, one, two, four;
#pragma unroll 1
            for (u32 i = 0; i < step.source_count; i++) {
                bool last = i + 1 == step.source_count;
                value.load(step, i, index);
                value.carry(i & 1, last, one) && value.carry(i & 2, last, two) && value.carry(i & 4, last, four);
            }
            value.store(step, index);
        }
    }
};

KERNEL fold(ARGUMENT Step step) {
    if (!admit(step)) return;
    u32 packs = step.alignment == 16 ? step.count / LANES : 0;
    Lanes<A, LANES, 16>::fold(step, 0, packs);
    Lanes<A, 1, A::ALIGNMENT>::fold(step, packs * LANES, step.count);
}
