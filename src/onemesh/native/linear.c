/* The product of a few rows with a large matrix, as in decoding, at the speed at which one core reads memory.

   A core's prefetcher keeps few lines in flight for each page, so the matrix is read at STREAMS distant places at
   once. That takes about half the time of a BLAS, which reads neighbouring rows. */
#include "module.h"

#include <stdint.h>

#if defined(__x86_64__)

/* Bytes to prefetch ahead. On AMD's cores, what is read only once passes the second-level cache by, and leaves the
   interpreter there. On Intel's servers that hint fills the first level alone, so a line that leaves it is read twice. */
enum { STREAMS = 8, NEAR = 512, FAR = 1536 };

typedef struct {
    float *out;
    const float *x, *weight, *bias;
    int64_t rows, outputs, inputs;
} Product;

#define UNROLLED _Pragma("GCC unroll 16")

#define DEFINE(name, isa, lanes)                                                                          \
    __attribute__((target(isa))) static void name(const Product *p) {                                     \
        typedef float vector __attribute__((vector_size(4 * lanes), aligned(4), may_alias));              \
        const int64_t inputs = p->inputs, apart = (p->outputs + STREAMS - 1) / STREAMS;                   \
        const int bypass = p->rows == 1 && __builtin_cpu_is("amd");                                       \
        for (int64_t first = 0; first < apart; first++) {                                                 \
            const float *w[STREAMS];                                                                      \
            UNROLLED for (int s = 0; s < STREAMS; s++) {                                                  \
                int64_t j = first + s * apart;                                                            \
                w[s] = p->weight + (j < p->outputs ? j : first) * inputs;                                 \
            }                                                                                             \
            for (int64_t row = 0; row < p->rows; row++) {                                                 \
                const float *x = p->x + row * inputs;                                                     \
                vector sums[STREAMS] = {0};                                                               \
                int64_t i = 0;                                                                            \
                for (; i + lanes <= inputs; i += lanes) {                                                 \
                    vector values = *(const vector *)(x + i);                                             \
                    UNROLLED for (int s = 0; s < STREAMS; s++) {                                          \
                        if (bypass) __builtin_prefetch((const char *)(w[s] + i) + NEAR, 0, 0);            \
                        else __builtin_prefetch((const char *)(w[s] + i) + FAR, 0, 2);                    \
                        sums[s] += values * *(const vector *)(w[s] + i);                                  \
                    }                                                                                     \
                }                                                                                         \
                UNROLLED for (int s = 0; s < STREAMS; s++) {                                              \
                    union { vector whole; quad quads[lanes / 4]; } sum = {sums[s]};                       \
                    UNROLLED for (int q = 1; q < lanes / 4; q++) sum.quads[0] += sum.quads[q];            \
                    float total = (sum.quads[0][0] + sum.quads[0][2]) + (sum.quads[0][1] + sum.quads[0][3]); \
                    for (int64_t rest = i; rest < inputs; rest++) total += x[rest] * w[s][rest];          \
                    int64_t j = first + s * apart;                                                        \
                    if (j < p->outputs) p->out[row * p->outputs + j] = p->bias ? total + p->bias[j] : total; \
                }                                                                                         \
            }                                                                                             \
        }                                                                                                 \
    }

typedef float quad __attribute__((vector_size(16)));
DEFINE(linear_avx512, "avx512f", 16)
DEFINE(linear_avx2, "avx2", 8)
#endif

/* linear(out, x, weight, bias, rows, outputs, inputs): addresses of dense float32 arrays, the bias's may be 0.
   False, with nothing done, on a CPU that it has no code for. */
static PyObject *linear(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 7) return PyErr_Format(PyExc_TypeError, "linear takes four addresses and three sizes");
#if defined(__x86_64__)
    int64_t n[7];
    for (int i = 0; i < 7; i++) n[i] = PyLong_AsLongLong(args[i]);
    if (PyErr_Occurred()) return NULL;
    Product product = {(float *)n[0], (const float *)n[1], (const float *)n[2], (const float *)n[3], n[4], n[5], n[6]};
    if (__builtin_cpu_supports("avx2")) {
        Py_BEGIN_ALLOW_THREADS
        (__builtin_cpu_supports("avx512f") ? linear_avx512 : linear_avx2)(&product);
        Py_END_ALLOW_THREADS
        Py_RETURN_TRUE;
    }
#endif
    Py_RETURN_FALSE;
}

static PyMethodDef linear_functions[] = {
    {"linear", (PyCFunction)(void (*)(void))linear, METH_FASTCALL, NULL},
    {NULL},
};
ONEMESH_FUNCTIONS(linear_functions)
