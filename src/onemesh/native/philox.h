/* Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), and what becomes of its 128 bits.
 *
 * Compiled as C for CPUs and as CUDA for GPUs, so it includes nothing. The conversions have no branches,
 * so that loops over them vectorise, and call no maths library, so that every machine rounds alike. */
#ifdef __CUDACC__
#define PHILOX_FN __device__ __forceinline__
#else
#define PHILOX_FN static inline __attribute__((always_inline))
#endif

typedef unsigned int u32;
typedef unsigned long long u64;

#define PHILOX_M0 0xD2511F53u
#define PHILOX_M1 0xCD9E8D57u
#define PHILOX_W0 0x9E3779B9u
#define PHILOX_W1 0xBB67AE85u

/* worker/philox.py has the same order. */
enum { UNIFORM32, NORMAL32, UNIFORM64, NORMAL64, INTEGER, BERNOULLI8, BERNOULLI16, BERNOULLI32, BERNOULLI64 };

typedef struct {
    double shift, scale, low, high; /* floats: shift + scale * x; uniform ones are held within [low, high] */
    u64 base, span; /* integers: base + [0, span), where 0 spans 2^64. Bernoulli: base if a word <= span */
} Parameters;

/* Value i of the global tensor comes from counter i >> philox_log2_values(kind). */
PHILOX_FN int philox_log2_values(int kind) {
    return kind == INTEGER ? 0 : kind == UNIFORM64 || kind == NORMAL64 ? 1 : 2;
}

PHILOX_FN int philox_log2_bytes(int kind) {
    return kind >= BERNOULLI8 ? kind - BERNOULLI8 : kind <= NORMAL32 ? 2 : 3;
}

PHILOX_FN void philox_words(u64 counter, u64 key, u32 *w0, u32 *w1, u32 *w2, u32 *w3) {
    u32 a = (u32)counter, b = (u32)(counter >> 32), c = 0, d = 0, k0 = (u32)key, k1 = (u32)(key >> 32);
#ifndef __CUDACC__
#pragma GCC unroll 10
#endif
    for (int round = 0; round < 10; round++, k0 += PHILOX_W0, k1 += PHILOX_W1) {
        u64 p = (u64)PHILOX_M0 * a, q = (u64)PHILOX_M1 * c;
        a = (u32)(q >> 32) ^ b ^ k0, b = (u32)q;
        c = (u32)(p >> 32) ^ d ^ k1, d = (u32)p;
    }
    *w0 = a, *w1 = b, *w2 = c, *w3 = d;
}

typedef union { float real; u32 bits; } Bits32;
typedef union { double real; u64 bits; } Bits64;

PHILOX_FN float uniform32(u32 w, float shift, float scale, float low, float high) {
    float x = shift + scale * ((float)(int)(w >> 8) * 5.9604644775390625e-8f);
    x = x < high ? x : high;
    return x > low ? x : low;
}

/* 53 bits in [0, 1), by way of 32-bit integers: AVX2 converts no wider ones. */
PHILOX_FN double unit64(u32 low, u32 high) {
    return ((double)(int)(high >> 5) * 67108864.0 + (double)(int)(low >> 6)) * (1.0 / 9007199254740992.0);
}

PHILOX_FN double uniform64(u32 low, u32 high, Parameters p) {
    double x = p.shift + p.scale * unit64(low, high);
    x = x < p.high ? x : p.high;
    return x > p.low ? x : p.low;
}

/* Box-Muller. The logarithm is the series of 2 atanh((m - 1) / (m + 1)), for a mantissa m in [0.707, 1.414).
 * The angle is drawn within 45 degrees of the x axis, where Taylor's series are short, and two more bits
 * mirror the point into the other three quarters. */
PHILOX_FN void normal32(u32 v, u32 w, float mean, float std, float *first, float *second) {
    Bits32 m = {((float)(int)(v >> 1) + 0.5f) * (1.0f / 2147483648.0f)};
    int exponent = (int)(m.bits - 0x3F3504F3u) >> 23;
    m.bits -= (u32)exponent << 23;
    float s = (m.real - 1.0f) / (m.real + 1.0f), t = s * s;
    float half_log = s * (1.0f + t * (1.0f / 3 + t * (1.0f / 5 + t * (1.0f / 7 + t * (1.0f / 9)))));
    float radius = std * sqrtf((float)exponent * -1.3862943611198906f - 4.0f * half_log);
    float x = (float)(int)((w & ~3u) | 2u) * (0.7853981633974483f / 2147483648.0f), y = x * x;
    Bits32 sine = {x + x * y * (-1.0f / 6 + y * (1.0f / 120 + y * (-1.0f / 5040 + y * (1.0f / 362880))))};
    Bits32 cosine = {1.0f + y * (-0.5f + y * (1.0f / 24 + y * (-1.0f / 720 + y * (1.0f / 40320))))};
    cosine.bits ^= w << 31;
    u32 swap = (sine.bits ^ cosine.bits) & (0u - ((w >> 1) & 1u));
    sine.bits ^= swap, cosine.bits ^= swap;
    *first = mean + radius * cosine.real, *second = mean + radius * sine.real;
}

PHILOX_FN void normal64(u32 w0, u32 w1, u32 w2, u32 w3, Parameters p, double *first, double *second) {
    Bits64 m = {1.0 - unit64(w0, w1)};
    int exponent = (int)((u32)(m.bits >> 32) - 0x3FE6A09Eu) >> 20;
    m.bits -= (u64)(long long)exponent << 52;
    double s = (m.real - 1.0) / (m.real + 1.0), t = s * s;
    double tail = 1.0 / 13 + t * (1.0 / 15 + t * (1.0 / 17 + t * (1.0 / 19 + t * (1.0 / 21))));
    tail = 1.0 / 3 + t * (1.0 / 5 + t * (1.0 / 7 + t * (1.0 / 9 + t * (1.0 / 11 + t * tail))));
    double radius = p.scale * sqrt((double)exponent * -1.3862943611198906 - 4.0 * (s + s * t * tail));
    double x = (unit64(w2, w3) - 0.5) * 1.5707963267948966, y = x * x;
    double odd = -1.0 / 39916800 + y * (1.0 / 6227020800.0 + y * (-1.0 / 1307674368000.0));
    double even = 1.0 / 479001600 + y * (-1.0 / 87178291200.0 + y * (1.0 / 20922789888000.0));
    odd = -1.0 / 6 + y * (1.0 / 120 + y * (-1.0 / 5040 + y * (1.0 / 362880 + y * odd)));
    even = 1.0 / 24 + y * (-1.0 / 720 + y * (1.0 / 40320 + y * (-1.0 / 3628800 + y * even)));
    Bits64 sine = {x + x * y * odd}, cosine = {1.0 + y * (-0.5 + y * even)};
    cosine.bits ^= (u64)w2 << 63;
    u64 swap = (sine.bits ^ cosine.bits) & (0ull - ((w2 >> 1) & 1u));
    sine.bits ^= swap, cosine.bits ^= swap;
    *first = p.shift + radius * cosine.real, *second = p.shift + radius * sine.real;
}

PHILOX_FN u64 multiply_high(u64 a, u64 b) {
#ifdef __CUDACC__
    return __umul64hi(a, b);
#else
    return (u64)(((unsigned __int128)a * b) >> 64);
#endif
}

/* A 128-bit fraction times the span: no value is favoured by more than 2^-64. */
PHILOX_FN u64 integer(u64 low, u64 high, Parameters p) {
    u64 middle = high * p.span, carry = middle + multiply_high(low, p.span) < middle;
    return p.base + (p.span ? multiply_high(high, p.span) + carry : high);
}

#define PHILOX_BERNOULLI(type)                                                                   \
    {                                                                                            \
        type *x = (type *)out + 4 * i, one = (type)p.base;                                       \
        u32 limit = (u32)p.span;                                                                 \
        x[0] = w0 <= limit ? one : 0, x[1] = w1 <= limit ? one : 0;                              \
        x[2] = w2 <= limit ? one : 0, x[3] = w3 <= limit ? one : 0;                              \
    }

/* Stores the values of one counter as group i of `out`. */
PHILOX_FN void philox_values(int kind, Parameters p, u32 w0, u32 w1, u32 w2, u32 w3, void *out, int i) {
    float shift = (float)p.shift, scale = (float)p.scale, low = (float)p.low, high = (float)p.high;
    if (kind == UNIFORM32) {
        float *x = (float *)out + 4 * i;
        x[0] = uniform32(w0, shift, scale, low, high), x[1] = uniform32(w1, shift, scale, low, high);
        x[2] = uniform32(w2, shift, scale, low, high), x[3] = uniform32(w3, shift, scale, low, high);
    } else if (kind == NORMAL32) {
        float *x = (float *)out + 4 * i;
        normal32(w0, w1, shift, scale, x, x + 1);
        normal32(w2, w3, shift, scale, x + 2, x + 3);
    } else if (kind == UNIFORM64) {
        double *x = (double *)out + 2 * i;
        x[0] = uniform64(w0, w1, p), x[1] = uniform64(w2, w3, p);
    } else if (kind == NORMAL64) {
        normal64(w0, w1, w2, w3, p, (double *)out + 2 * i, (double *)out + 2 * i + 1);
    } else if (kind == INTEGER) {
        ((u64 *)out)[i] = integer(w0 | (u64)w1 << 32, w2 | (u64)w3 << 32, p);
    } else if (kind == BERNOULLI8) PHILOX_BERNOULLI(unsigned char)
    else if (kind == BERNOULLI16) PHILOX_BERNOULLI(unsigned short)
    else if (kind == BERNOULLI32) PHILOX_BERNOULLI(u32)
    else PHILOX_BERNOULLI(u64)
}

/* A box is an array of integers: the number of dimensions; then, from the last dimension to the first, the
 * global stride, the local length, the number of ranges, and each range's start and stop. */
enum { STRIDE, LENGTH, RANGE_COUNT, RANGES };

#ifdef __CUDACC__
/* A thread fills four neighbouring elements, which mostly share their counter. */
template <int kind, typename Element>
PHILOX_FN void philox_fill(Element *out, long long count, const long long *box, u64 key, Parameters p) {
    long long element = 4 * (blockIdx.x * (long long)blockDim.x + threadIdx.x), left_in_run = 0;
    u64 index = 0, counter = ~0ull, group[4];
    for (int k = 0; k < 4 && element < count; k++, element++, index++, left_in_run--) {
        if (left_in_run == 0) {
            const long long *dimension = box + 1;
            long long rest = element;
            index = 0;
            for (int d = 0; d < box[0]; d++, dimension += RANGES + 2 * dimension[RANGE_COUNT]) {
                long long place = rest;
                if (d + 1 < box[0]) rest /= dimension[LENGTH], place -= rest * dimension[LENGTH];
                const long long *range = dimension + RANGES;
                for (; place >= range[1] - range[0]; range += 2) place -= range[1] - range[0];
                index += (range[0] + place) * dimension[STRIDE];
                if (d == 0) left_in_run = range[1] - range[0] - place;
            }
        }
        if (index >> philox_log2_values(kind) != counter) {
            u32 w0, w1, w2, w3;
            counter = index >> philox_log2_values(kind);
            philox_words(counter, key, &w0, &w1, &w2, &w3);
            philox_values(kind, p, w0, w1, w2, w3, group, 0);
        }
        int within = (int)(index - (counter << philox_log2_values(kind)));
        memcpy(out + element, (char *)group + within * sizeof(Element), sizeof(Element));
    }
}
#endif
