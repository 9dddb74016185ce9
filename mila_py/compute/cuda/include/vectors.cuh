// Storage types, and small vectors of floats that are loaded and stored 16 bytes at a time.
#pragma once

using i64 = long long;
using u64 = unsigned long long;

// Storage only: all arithmetic is FP32. CUDA's own 16-bit headers would triple the compile time.
struct fp16 { unsigned short bits; };
struct bf16 { unsigned short bits; };

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

INLINE float infinity() { return __uint_as_float(0x7f800000u); }

INLINE float widen(float x) { return x; }
INLINE float widen(bf16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
INLINE float widen(fp16 x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

// Rounds to nearest, ties to even.
template <class T> INLINE T narrow(float x);
template <> INLINE float narrow<float>(float x) { return x; }
template <> INLINE fp16 narrow<fp16>(float x) {
    fp16 stored;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(stored.bits) : "f"(x));
    return stored;
}
template <> INLINE bf16 narrow<bf16>(float x) {
    bf16 stored;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(stored.bits) : "f"(x));
#else
    unsigned bits = __float_as_uint(x);
    stored.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
    return stored;
}

// Two 16-bit elements in one word, which sm_80 and later round with one instruction.
template <class T> INLINE unsigned narrow_pair(float low, float high) {
    return narrow<T>(low).bits | unsigned(narrow<T>(high).bits) << 16;
}
#if __CUDA_ARCH__ >= 800
template <> INLINE unsigned narrow_pair<fp16>(float low, float high) {
    unsigned word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}
template <> INLINE unsigned narrow_pair<bf16>(float low, float high) {
    unsigned word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}
#endif

// Unlike fmaxf and fminf, these keep a NaN in `value`.
INLINE float at_least(float value, float bound) { return value < bound ? bound : value; }
INLINE float at_most(float value, float bound) { return value > bound ? bound : value; }

// N floats with elementwise arithmetic. A float beside one is spread over it.
template <int N> struct Vec {
    float v[N];

    Vec() = default;
    INLINE Vec(float value) { UNROLL for (int i = 0; i < N; ++i) v[i] = value; }
    INLINE float& operator[](int i) { return v[i]; }
    INLINE float operator[](int i) const { return v[i]; }

#define VEC_OPERATOR(op)                                          \
    friend INLINE Vec operator op(Vec a, const Vec& b) {          \
        UNROLL for (int i = 0; i < N; ++i) a[i] = a[i] op b[i];   \
        return a;                                                 \
    }                                                             \
    INLINE Vec& operator op##=(const Vec& b) { return *this = *this op b; }
    VEC_OPERATOR(+) VEC_OPERATOR(-) VEC_OPERATOR(*) VEC_OPERATOR(/)
#undef VEC_OPERATOR
};

template <class... F> INLINE Vec<sizeof...(F)> vec(F... values) {
    Vec<sizeof...(F)> result;
    int i = 0;
    ((result[i++] = values), ...);
    return result;
}

// f applied to each element of one or more vectors.
template <class F, int N, class... More> INLINE Vec<N> map(F f, Vec<N> a, More... more) {
    UNROLL for (int i = 0; i < N; ++i) a[i] = f(a[i], more[i]...);
    return a;
}

// total + Σ a·b, as a chain of fused multiply-adds.
template <int N> INLINE float dot(Vec<N> a, Vec<N> b, float total = 0.f) {
    UNROLL for (int i = 0; i < N; ++i) total = fmaf(a[i], b[i], total);
    return total;
}

template <int N> INLINE float sum(Vec<N> a) {
    UNROLL for (int i = 1; i < N; ++i) a[0] += a[i];
    return a[0];
}

// The elements of T in one 16-byte load, or 1 where addresses or widths do not allow it.
template <class T, bool ALIGNED> constexpr int PACK = ALIGNED ? 16 / sizeof(T) : 1;

// N stored elements, as they lie in memory. Kept like this, 16-bit data takes half the registers.
// For N > 1 the address must be a multiple of the pack's size, or of 16 if it is larger.
template <class T, int N> struct Pack {
    static constexpr int WORDS = N * sizeof(T) / 4;
    static_assert(WORDS == 2 || WORDS % 4 == 0, "a pack is 8 bytes or a multiple of 16");
    unsigned words[WORDS];

    Pack() = default;
    INLINE Pack(Vec<N> value) {
        UNROLL for (int i = 0; i < WORDS; ++i) {
            if constexpr (sizeof(T) == 4) words[i] = __float_as_uint(value[i]);
            else words[i] = narrow_pair<T>(value[2 * i], value[2 * i + 1]);
        }
    }
    INLINE Vec<N> widened() const {
        Vec<N> value;
        UNROLL for (int i = 0; i < N; ++i) {
            if constexpr (sizeof(T) == 4) value[i] = __uint_as_float(words[i]);
            else value[i] = widen(T{(unsigned short)(words[i / 2] >> i % 2 * 16)});
        }
        return value;
    }
    INLINE void read(const T* from) {
        if constexpr (WORDS == 2) {
            uint2 w = *reinterpret_cast<const uint2*>(from);
            words[0] = w.x, words[1] = w.y;
        } else {
            UNROLL for (int i = 0; i < WORDS; i += 4) {
                uint4 w = reinterpret_cast<const uint4*>(from)[i / 4];
                words[i] = w.x, words[i + 1] = w.y, words[i + 2] = w.z, words[i + 3] = w.w;
            }
        }
    }
    INLINE void write(T* to) const {
        if constexpr (WORDS == 2) {
            *reinterpret_cast<uint2*>(to) = make_uint2(words[0], words[1]);
        } else {
            UNROLL for (int i = 0; i < WORDS; i += 4)
                reinterpret_cast<uint4*>(to)[i / 4] =
                    make_uint4(words[i], words[i + 1], words[i + 2], words[i + 3]);
        }
    }
};

template <class T> struct Pack<T, 1> {
    T element;

    Pack() = default;
    INLINE Pack(Vec<1> value) : element(narrow<T>(value[0])) {}
    INLINE Vec<1> widened() const { return widen(element); }
    INLINE void read(const T* from) { element = *from; }
    INLINE void write(T* to) const { *to = element; }
};

template <int N, class T> INLINE Vec<N> load(const T* from) {
    Pack<T, N> pack;
    pack.read(from);
    return pack.widened();
}

template <int N, class T> INLINE void store(T* to, Vec<N> value) { Pack<T, N>(value).write(to); }
