// What each operator computes on each type, to the same bits as src/host/reduce.
//
// A format says how an `Element` in memory becomes a `Value` in a register, and back.

template <class T> struct Same {
    typedef T Element;
    typedef T Value;
    static INLINE T widen(T element) { return element; }
    static INLINE T narrow(T value) { return value; }
};

// Adds what makes dropping the low `bits` round to nearest, ties to even.
INLINE u32 round_off(u32 word, int bits) { return word + (1u << (bits - 1)) - 1 + (word >> bits & 1); }

struct F16 {
    typedef u16 Element;
    typedef float Value;
    static INLINE float widen(u16 element) {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(element));
        return value;
    }
    static INLINE u16 narrow(float value) {
        u16 element;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(element) : "f"(value));
        return element;
    }
};

struct Bf16 {
    typedef u16 Element;
    typedef float Value;
    static INLINE float widen(u16 element) { return __uint_as_float((u32)element << 16); }
    static INLINE u16 narrow(float value) {
        return value != value ? 0x7fff : round_off(__float_as_uint(value), 16) >> 16;
    }
};

// The conversions of src/types/element/fp8.rs, which explains them. Narrowing saturates.
template <int MANTISSA_BITS, int BIAS, u32 LARGEST> struct Fp8 {
    typedef u8 Element;
    typedef float Value;
    static constexpr u32 SHIFT = 23 - MANTISSA_BITS;
    static constexpr u32 REBIAS = (127 - BIAS) << 23;
    static constexpr u32 SMALLEST_NORMAL = REBIAS + (1 << 23);
    static constexpr u32 UNIT = SMALLEST_NORMAL + (SHIFT << 23);

    static INLINE float widen(u8 element) {
        u32 code = element & 0x7f;
        u32 subnormal = __float_as_uint(__uint_as_float(UNIT + code) - __uint_as_float(UNIT));
        u32 finite = code < 1 << MANTISSA_BITS ? subnormal : (code << SHIFT) + REBIAS;
        return __uint_as_float((code > LARGEST ? code << SHIFT | 0x7f800000 : finite) | (element & 0x80u) << 24);
    }
    static INLINE u8 narrow(float value) {
        u32 bits = min(__float_as_uint(value) & 0x7fffffff, REBIAS + (LARGEST << SHIFT));
        u32 subnormal = __float_as_uint(__uint_as_float(bits) + __uint_as_float(UNIT)) - UNIT;
        u32 finite = bits < SMALLEST_NORMAL ? subnormal : round_off(bits - REBIAS, SHIFT) >> SHIFT;
        return (value != value ? 0x7f : finite) | (__float_as_uint(value) >> 24 & 0x80);
    }
};

typedef Fp8<3, 7, 0x7e> F8E4M3;
typedef Fp8<2, 15, 0x7b> F8E5M2;

// The types in which a value wraps round without overflow, and is divided without loss.
template <class T> struct Number { typedef u32 Ring; typedef int Field; };
template <> struct Number<u32> { typedef u32 Ring; typedef u32 Field; };
template <> struct Number<u64> { typedef u64 Ring; typedef u64 Field; };
template <> struct Number<long long> { typedef u64 Ring; typedef long long Field; };
template <> struct Number<float> { typedef float Ring; typedef float Field; };
template <> struct Number<double> { typedef double Ring; typedef double Field; };

// An arithmetic is a format with a way to `combine` two values.
template <class Format> struct Arithmetic : Format {
    // Whether it can also multiply its input and divide its result.
    static constexpr bool SCALES = false;
    // What the address of an element is sure to be a multiple of.
    static constexpr int ALIGNMENT = sizeof(typename Format::Element);
};

// The sum, the mean and the pre-multiplied sum.
template <class Format> struct Sum : Arithmetic<Format> {
    typedef typename Format::Value V;
    typedef typename Number<V>::Ring Ring;
    typedef typename Number<V>::Field Field;
    static constexpr bool SCALES = true;
    static INLINE V combine(V a, V b) { return (Ring)a + (Ring)b; }
    static INLINE V multiply(V a, V factor) { return (Ring)a * (Ring)factor; }
    static INLINE V divide(V a, u32 ranks) { return (Field)a / (Field)ranks; }
};

template <class Format> struct Product : Arithmetic<Format> {
    typedef typename Format::Value V;
    static INLINE V combine(V a, V b) { return Sum<Format>::multiply(a, b); }
};

template <class T> struct Or : Arithmetic<Same<T>> {
    static INLINE T combine(T a, T b) { return a | b; }
};

template <class T> struct And : Arithmetic<Same<T>> {
    static INLINE T combine(T a, T b) { return a & b; }
};

template <class T> struct Xor : Arithmetic<Same<T>> {
    static INLINE T combine(T a, T b) { return a ^ b; }
};

template <class T, bool MAX> struct Extreme : Arithmetic<Same<T>> {
    static INLINE T combine(T a, T b) { return (MAX ? a < b : b < a) ? b : a; }
};

// The minimum or maximum of floats, taken on their bits `T`. A number beats NaN, and -0 is below +0.
template <class T, u64 NANS_OF_EACH_SIGN, bool MAX> struct FloatExtreme : Arithmetic<Same<T>> {
    // The least key wins. The NaNs lie at both ends of the order, so those below are wrapped to the top.
    static INLINE T key(T bits) {
        constexpr T SIGN = (T)1 << (8 * sizeof(T) - 1);
        T ordered = bits & SIGN ? ~bits : bits | SIGN;
        return (MAX ? ~ordered : ordered) - (T)NANS_OF_EACH_SIGN;
    }
    static INLINE T combine(T a, T b) { return key(b) < key(a) ? b : a; }
};

// A caller's function. Every result goes back to the element type, as on the host.
template <class Format, class Function, int ELEMENT_ALIGNMENT> struct Custom : Arithmetic<Same<typename Format::Element>> {
    typedef typename Format::Element E;
    static constexpr int ALIGNMENT = ELEMENT_ALIGNMENT;
    static INLINE E combine(const E& a, const E& b) {
        return Format::narrow(Function::apply(Format::widen(a), Format::widen(b)));
    }
};

struct Bool {
    typedef u8 Element;
    typedef bool Value;
    static INLINE bool widen(u8 element) { return element; }
    static INLINE u8 narrow(bool value) { return value; }
};
