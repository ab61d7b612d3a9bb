// A block's pass over one tile: it copies one source, or reduces several, into each sink.
//
// Arrays that are loaded under a condition start as zeros. Otherwise the compiler would keep their old values
// in registers throughout the kernel, and spill.

// Where one source or sink of the current tile lies.
struct Location {
    u64 address;
    // The bits of the element that a source is multiplied by.
    u64 factor;
    bool is_scaled;
    // Whether it holds partial sums that are wider than elements.
    bool is_wide;
};

// The sources, and from `MAX_FAN` on the sinks.
__shared__ Location locations[2 * MAX_FAN];

struct Pass {
    // Elements; for a copy, bytes.
    u32 count;
    u32 source_count;
    u32 sink_count;
    // The low four bits of all addresses, ORed together.
    u32 misalignment;
    // What the result is divided by; 0 for nothing.
    u32 divisor;
};

// Copies the words `from..to`. A thread issues `UNROLL` loads before it stores.
template <int BYTES, int UNROLL> INLINE void copy_words(const Pass& pass, u32 from, u32 to) {
    u64 source = locations[0].address;
#pragma unroll 1
    for (u32 first = from + threadIdx.x; first < to; first += UNROLL * blockDim.x) {
        typename Word<BYTES>::Type words[UNROLL] = {};
#pragma unroll
        for (int u = 0; u < UNROLL; u++) {
            u32 at = first + u * blockDim.x;
            if (at < to) words[u] = Word<BYTES>::load(source + (u64)at * BYTES);
        }
#pragma unroll 1
        for (u32 i = 0; i < pass.sink_count; i++) {
            u64 sink = locations[MAX_FAN + i].address;
            if (sink == source) continue;
#pragma unroll
            for (int u = 0; u < UNROLL; u++) {
                u32 at = first + u * blockDim.x;
                if (at < to) Word<BYTES>::store(sink + (u64)at * BYTES, words[u]);
            }
        }
    }
}

INLINE void copy(const Pass& pass) {
    if (pass.sink_count == 1 && locations[MAX_FAN].address == locations[0].address) return;
    u32 done = 0;
    if (pass.misalignment == 0) {
        copy_words<16, 4>(pass, 0, pass.count / 16);
        done = pass.count & ~15u;
    } else if (pass.misalignment % 4 == 0) {
        copy_words<4, 4>(pass, 0, pass.count / 4);
        done = pass.count & ~3u;
    }
    copy_words<1, 2>(pass, done, pass.count);
}

// `N` neighbouring values, and the same bytes as the widest words that an address of `ALIGNMENT` allows.
template <class T, int N, int ALIGNMENT> union Pack {
    static constexpr int BYTES = N * sizeof(T);
    static constexpr int WORD = (BYTES | ALIGNMENT) & -(BYTES | ALIGNMENT);

    T at[N];
    typename Word<WORD>::Type words[BYTES / WORD];

    INLINE Pack() {}
    INLINE void load(u64 array, u32 index, int first_word = 0) {
        for (int i = first_word; i < BYTES / WORD; i++) words[i] = Word<WORD>::load(array + (u64)index * BYTES + i * WORD);
    }
    INLINE void store_to_sinks(const Pass& pass, u32 index) const {
#pragma unroll 1
        for (u32 sink = 0; sink < pass.sink_count; sink++) {
            u64 address = locations[MAX_FAN + sink].address + (u64)index * BYTES;
            for (int i = 0; i < BYTES / WORD; i++) Word<WORD>::store(address + i * WORD, words[i]);
        }
    }
};

// `N` neighbouring values of the arithmetic `A`, in one thread's registers.
template <class A, int N, int ALIGNMENT> struct Values {
    typedef typename A::Element Element;
    typedef typename A::Value Value;
    static constexpr bool WIDENS = sizeof(Value) > sizeof(Element);
    typedef Pack<Element, N, ALIGNMENT> Narrow;
    typedef Pack<Value, N, (WIDENS && ALIGNMENT < 4 ? 4 : ALIGNMENT)> Wide;

    Value at[N];

    static INLINE bool is_wide(const Location& location) { return WIDENS && location.is_wide; }

    INLINE void set(const Wide& pack) {
        for (int i = 0; i < N; i++) at[i] = pack.at[i];
    }

    INLINE void widen(const Narrow& pack, const Location& source) {
        for (int i = 0; i < N; i++) at[i] = A::widen(pack.at[i]);
        if constexpr (A::SCALES) {
            if (source.is_scaled) {
                Pack<Element, 1, 8> factor;
                factor.words[0] = source.factor;
                Value value = A::widen(factor.at[0]);
                for (int i = 0; i < N; i++) at[i] = A::multiply(at[i], value);
            }
        }
    }

    INLINE void combine(const Values& left, const Values& right) {
        for (int i = 0; i < N; i++) at[i] = A::combine(left.at[i], right.at[i]);
    }

    INLINE void store(const Pass& pass, u32 index) {
        if constexpr (A::SCALES) {
            if (pass.divisor) {
#pragma unroll
                for (int i = 0; i < N; i++) at[i] = A::divide(at[i], pass.divisor);
            }
        }
        if (is_wide(locations[MAX_FAN])) {
            Wide pack;
            for (int i = 0; i < N; i++) pack.at[i] = at[i];
            pack.store_to_sinks(pass, index);
        } else {
            Narrow pack;
            for (int i = 0; i < N; i++) pack.at[i] = A::narrow(at[i]);
            pack.store_to_sinks(pass, index);
        }
    }
};

// The main loop. A thread takes 16 bytes of elements at a time from each source. It issues the loads of up to
// four sources together, and reduces them as (a + b) + (c + d). A second four is added to the right of that.
template <class A> struct VectorLoop {
    static constexpr int LANES = 16 / sizeof(typename A::Element);
    // Two packs of many lanes would not fit the registers. Two packs of a 16-bit sum barely fit.
    static constexpr int UNROLL = LANES < 8 || (LANES == 8 && A::SCALES) ? 2 : 1;
    typedef Values<A, LANES, 16> V;

    // The values of a source, given its first 16 bytes. Wide values have more, mostly in the same cache line.
    static INLINE V decode(uint4 word, const Location& source, u32 index) {
        V values;
        if (V::is_wide(source)) {
            typename V::Wide pack;
            pack.words[0] = word;
            pack.load(source.address, index, 1);
            values.set(pack);
        } else {
            typename V::Narrow pack;
            pack.words[0] = word;
            values.widen(pack, source);
        }
        return values;
    }

    static INLINE V reduce_four(const uint4* words, const Location* sources, u32 count, u32 index) {
        V left = decode(words[0], sources[0], index);
        if (count > 1) left.combine(left, decode(words[1], sources[1], index));
        if (count > 2) {
            V right = decode(words[2], sources[2], index);
            if (count > 3) right.combine(right, decode(words[3], sources[3], index));
            left.combine(left, right);
        }
        return left;
    }

    static INLINE void run(const Pass& pass, u32 packs) {
#pragma unroll 1
        for (u32 first = threadIdx.x; first < packs; first += UNROLL * blockDim.x) {
            V sums[UNROLL] = {};
#pragma unroll 1
            for (u32 group = 0; group < pass.source_count; group += 4) {
                const Location* sources = locations + group;
                u32 count = pass.source_count - group;
                uint4 words[UNROLL][4] = {};
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    u32 pack_bytes = V::is_wide(sources[i]) ? V::Wide::BYTES : 16;
#pragma unroll
                    for (int u = 0; u < UNROLL; u++) {
                        u32 index = first + u * blockDim.x;
                        if (i < count && index < packs) words[u][i] = Word<16>::load(sources[i].address + (u64)index * pack_bytes);
                    }
                }
#pragma unroll
                for (int u = 0; u < UNROLL; u++) {
                    u32 index = first + u * blockDim.x;
                    if (index >= packs) break;
                    V four = reduce_four(words[u], sources, count, index);
                    if (group) four.combine(sums[u], four);
                    sums[u] = four;
                }
            }
#pragma unroll
            for (int u = 0; u < UNROLL; u++) {
                u32 index = first + u * blockDim.x;
                if (index < packs) sums[u].store(pass, index);
            }
        }
    }
};

// One element at a time, for unaligned buffers, the end of a tile, and structs that do not divide 16 bytes.
// Subtrees merge as a binary counter carries, which gives the same tree as the main loop.
template <class A> struct ScalarLoop {
    typedef Values<A, 1, A::ALIGNMENT> V;

    // One binary digit of the source's index. If it is set, a subtree of that size is waiting, and joins
    // `value` on the left. Otherwise `value` waits in its place, unless no source follows.
    static INLINE bool carry(V& value, bool digit, bool is_last, V& waiting) {
        if (digit) {
            value.combine(waiting, value);
        } else if (!is_last) {
            waiting = value;
        }
        return digit || is_last;
    }

    static INLINE void run(const Pass& pass, u32 from) {
#pragma unroll 1
        for (u32 index = from + threadIdx.x; index < pass.count; index += blockDim.x) {
            V value = {}, one = {}, two = {}, four = {};
#pragma unroll 1
            for (u32 i = 0; i < pass.source_count; i++) {
                if (V::is_wide(locations[i])) {
                    typename V::Wide pack;
                    pack.load(locations[i].address, index);
                    value.set(pack);
                } else {
                    typename V::Narrow pack;
                    pack.load(locations[i].address, index);
                    value.widen(pack, locations[i]);
                }
                bool is_last = i + 1 == pass.source_count;
                carry(value, i & 1, is_last, one) && carry(value, i & 2, is_last, two) && carry(value, i & 4, is_last, four);
            }
            value.store(pass, index);
        }
    }
};

template <class A> INLINE void reduce(const Pass& pass) {
    u32 done = 0;
    if constexpr (16 % sizeof(typename A::Element) == 0) {
        u32 packs = pass.misalignment == 0 ? pass.count / VectorLoop<A>::LANES : 0;
        VectorLoop<A>::run(pass, packs);
        done = packs * VectorLoop<A>::LANES;
    }
    ScalarLoop<A>::run(pass, done);
}

template <class A> INLINE void reduce_by_elements(const Pass& pass) { ScalarLoop<A>::run(pass, 0); }
