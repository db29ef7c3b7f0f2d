/* Vector reductions for every dtype. */
#include "module.h"

#include "reduce.h"
#include <stdint.h>

typedef struct { float re, im; } complex64;
typedef struct { double re, im; } complex128;
typedef union { uint32_t bits; float value; } word;

static inline float from_bfloat16(uint16_t x) { return (word){.bits = (uint32_t)x << 16}.value; }

static inline uint16_t to_bfloat16(float x) {
    uint32_t bits = (word){.value = x}.bits;
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

#define SAME(x) (x)
#define SUM(x, y) (x + y)
#define PRODUCT(x, y) (x * y)
#define WRAPPING_PRODUCT(x, y) (1u * x * y)
#define LEAST(x, y) ((x < y) | (x != x) ? x : y)
#define GREATEST(x, y) ((x > y) | (x != x) ? x : y)
#define AND(x, y) (x & y)
#define OR(x, y) (x | y)
#define XOR(x, y) (x ^ y)
#define COMPLEX_PRODUCT(x, y) ((__typeof__(x)){x.re * y.re - x.im * y.im, x.re * y.im + x.im * y.re})

#define PLAIN(X, name, type, op) X(name, type, type, SAME, SAME, op)
#define ORDERED(X, name, type) PLAIN(X, min_##name, type, LEAST) PLAIN(X, max_##name, type, GREATEST)
#define REAL(X, name, type) \
    PLAIN(X, sum_##name, type, SUM) PLAIN(X, product_##name, type, PRODUCT) ORDERED(X, name, type)
/* Signed sums and products have the bits of unsigned ones. */
#define INTEGER(X, n)                                                                              \
    PLAIN(X, sum_uint##n, uint##n##_t, SUM) PLAIN(X, product_uint##n, uint##n##_t, WRAPPING_PRODUCT) \
    ORDERED(X, uint##n, uint##n##_t) ORDERED(X, int##n, int##n##_t)
#define BFLOAT16(X, name, op) X(name##_bfloat16, uint16_t, float, from_bfloat16, to_bfloat16, op)

#define KERNELS(X)                                                                                 \
    REAL(X, float32, float) REAL(X, float64, double)                                               \
    INTEGER(X, 8) INTEGER(X, 16) INTEGER(X, 32) INTEGER(X, 64)                                     \
    BFLOAT16(X, sum, SUM) BFLOAT16(X, product, PRODUCT) BFLOAT16(X, min, LEAST)                    \
    BFLOAT16(X, max, GREATEST)                                                                     \
    PLAIN(X, product_complex64, complex64, COMPLEX_PRODUCT)                                        \
    PLAIN(X, product_complex128, complex128, COMPLEX_PRODUCT)                                      \
    PLAIN(X, and_uint8, uint8_t, AND) PLAIN(X, or_uint8, uint8_t, OR) PLAIN(X, xor_uint8, uint8_t, XOR)

#define DEFINE(name, stored, computed, load, store, op)                                  \
    VECTORISED static void name(void *out, const void *a, const void *b, size_t bytes) { \
        _Pragma("GCC ivdep") for (size_t i = 0; i < bytes / sizeof(stored); i++) {       \
            computed x = load(((const stored *)a)[i]), y = load(((const stored *)b)[i]); \
            ((stored *)out)[i] = store(op(x, y));                                        \
        }                                                                                \
    }
KERNELS(DEFINE)

kernel find_kernel(const char *wanted) {
#define MATCH(name, ...) if (!strcmp(wanted, #name)) return name;
    KERNELS(MATCH)
    return NULL;
}
