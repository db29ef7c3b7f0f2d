/* Fills a box of a global tensor with counter-based random numbers. Called through ctypes. */
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

#include "philox.h"

#define BATCH 128 /* counters converted at a time; all the buffers fit in the first-level cache */
#define LANES 16  /* a batch is padded to a multiple of this */
#define CHUNK 65536 /* elements that a thread takes at a time; worth about one thread's start */
#define MAX_DIMENSIONS 64
#define MAX_THREADS 256

typedef struct { u32 w[4][BATCH]; } Words;
typedef void Generate(int kind, Parameters p, u64 key, const u64 *counters, int count, void *out);

PHILOX_FN void convert_kind(int kind, Parameters p, const Words *restrict words, int count, void *restrict out) {
    for (int i = 0; i < count; i++)
        philox_values(kind, p, words->w[0][i], words->w[1][i], words->w[2][i], words->w[3][i], out, i);
}

PHILOX_FN void convert(int kind, Parameters p, const Words *words, int count, void *out) {
#define CASE(constant) case constant: convert_kind(constant, p, words, count, out); break;
    switch (kind) {
        CASE(UNIFORM32) CASE(NORMAL32) CASE(UNIFORM64) CASE(NORMAL64) CASE(INTEGER)
        CASE(BERNOULLI8) CASE(BERNOULLI16) CASE(BERNOULLI32) CASE(BERNOULLI64)
    }
}

static void generate_portable(int kind, Parameters p, u64 key, const u64 *counters, int count, void *out) {
    Words words;
    for (int i = 0; i < count; i++)
        philox_words(counters[i], key, &words.w[0][i], &words.w[1][i], &words.w[2][i], &words.w[3][i]);
    convert(kind, p, &words, count, out);
}

#ifdef __x86_64__
#include <immintrin.h>

/* Each word sits in the low half of a 64-bit lane, which is all that the multiplication reads: the rounds
 * need no shuffles. Four vectors are in flight, to hide the multiplication's latency. */
__attribute__((target("avx2"))) static void generate_avx2(int kind, Parameters p, u64 key, const u64 *counters,
                                                          int count, void *out) {
    Words words;
    __m256i keys[10][2], m0 = _mm256_set1_epi64x(PHILOX_M0), m1 = _mm256_set1_epi64x(PHILOX_M1);
    for (u32 round = 0; round < 10; round++) {
        keys[round][0] = _mm256_set1_epi32((int)((u32)key + round * PHILOX_W0));
        keys[round][1] = _mm256_set1_epi32((int)((u32)(key >> 32) + round * PHILOX_W1));
    }
    for (int i = 0; i < count; i += LANES) {
        __m256i x[4][4];
        for (int v = 0; v < 4; v++) {
            x[v][0] = _mm256_loadu_si256((const __m256i *)(counters + i + 4 * v));
            x[v][1] = _mm256_srli_epi64(x[v][0], 32);
            x[v][2] = x[v][3] = _mm256_setzero_si256();
        }
#pragma GCC unroll 10
        for (int round = 0; round < 10; round++)
            for (int v = 0; v < 4; v++) {
                __m256i first = _mm256_mul_epu32(x[v][0], m0), second = _mm256_mul_epu32(x[v][2], m1);
                x[v][0] = _mm256_srli_epi64(second, 32) ^ x[v][1] ^ keys[round][0], x[v][1] = second;
                x[v][2] = _mm256_srli_epi64(first, 32) ^ x[v][3] ^ keys[round][1], x[v][3] = first;
            }
        for (int v = 0; v < 4; v += 2)
            for (int w = 0; w < 4; w++) {
                __m256i halves = (__m256i)_mm256_shuffle_ps((__m256)x[v][w], (__m256)x[v + 1][w], 0x88);
                _mm256_storeu_si256((__m256i *)&words.w[w][i + 4 * v], _mm256_permute4x64_epi64(halves, 0xD8));
            }
    }
    convert(kind, p, &words, count, out);
}
#endif

/* A place in a box: for each dimension, last first, the current range and the global coordinate. */
typedef struct {
    int dimensions;
    const int64_t *dimension[MAX_DIMENSIONS], *range[MAX_DIMENSIONS];
    int64_t at[MAX_DIMENSIONS], index;
} Cursor;

static void seek(Cursor *cursor, const int64_t *box, int64_t element) {
    const int64_t *dimension = box + 1;
    cursor->dimensions = (int)box[0], cursor->index = 0;
    for (int d = 0; d < box[0]; d++, dimension += RANGES + 2 * dimension[RANGE_COUNT]) {
        int64_t place = element % dimension[LENGTH];
        const int64_t *range = dimension + RANGES;
        for (; place >= range[1] - range[0]; range += 2) place -= range[1] - range[0];
        cursor->dimension[d] = dimension, cursor->range[d] = range, cursor->at[d] = range[0] + place;
        cursor->index += cursor->at[d] * dimension[STRIDE];
        element /= dimension[LENGTH];
    }
}

/* The steps must not pass the end of the last dimension's current range. */
static inline void advance(Cursor *cursor, int64_t steps) {
    for (int d = 0; d < cursor->dimensions; d++, steps = 1) {
        const int64_t *dimension = cursor->dimension[d], *range = cursor->range[d];
        int64_t at = cursor->at[d] + steps;
        int carry = 0;
        if (at == range[1]) {
            range += 2;
            carry = range == dimension + RANGES + 2 * dimension[RANGE_COUNT];
            cursor->range[d] = range = carry ? dimension + RANGES : range;
            at = range[0];
        }
        cursor->index += (at - cursor->at[d]) * dimension[STRIDE];
        cursor->at[d] = at;
        if (!carry) return;
    }
}

typedef struct {
    Generate *generate;
    int kind;
    Parameters parameters;
    u64 key;
    const int64_t *box;
    char *out;
    int64_t count;
    _Atomic int64_t next;
} Job;

/* The counters of many short rows share a batch, so that the vectors stay full. */
static void fill(const Job *job, int64_t begin, int64_t end) {
    const int log2_values = philox_log2_values(job->kind), log2_bytes = philox_log2_bytes(job->kind);
    char *out = job->out + (begin << log2_bytes), *out_end = job->out + (end << log2_bytes);
    Cursor cursor;
    seek(&cursor, job->box, begin);
    while (begin < end) {
        u64 counters[BATCH + LANES];
        struct { int start, bytes; } runs[BATCH];
        int used = 0, run_count = 0;
        do {
            u64 first = (u64)cursor.index >> log2_values;
            int skip = (int)(cursor.index - (first << log2_values));
            int64_t length = cursor.range[0][1] - cursor.at[0], room = ((BATCH - used) << log2_values) - skip;
            length = length < room ? length : room;
            length = length < end - begin ? length : end - begin;
            runs[run_count].start = ((used << log2_values) + skip) << log2_bytes;
            runs[run_count++].bytes = (int)length << log2_bytes;
            int needed = (int)((skip + length - 1) >> log2_values) + 1;
            counters[used] = first, counters[used + 1] = first + 1;
            for (int i = 2; i < needed; i++) counters[used + i] = first + i;
            used += needed, begin += length;
            advance(&cursor, length);
        } while (used < BATCH && begin < end);
        while (used % LANES) counters[used++] = 0;
        if (runs[0].bytes == used << (log2_values + log2_bytes)) {
            job->generate(job->kind, job->parameters, job->key, counters, used, out);
            out += runs[0].bytes;
            continue;
        }
        u64 values[4 * BATCH + 4];
        job->generate(job->kind, job->parameters, job->key, counters, used, values);
        for (int i = 0; i < run_count; out += runs[i++].bytes) {
            /* A copy of fixed size needs no call; the next run overwrites its excess. */
            if (runs[i].bytes <= 32 && out_end - out >= 32) memcpy(out, (char *)values + runs[i].start, 32);
            else memcpy(out, (char *)values + runs[i].start, runs[i].bytes);
        }
    }
}

static void *take_chunks(void *argument) {
    Job *job = argument;
    /* Large pieces go in large chunks, so that threads seldom fault in the same huge page. */
    int64_t chunk = job->count >= 256 * CHUNK ? 16 * CHUNK : CHUNK;
    for (int64_t begin; (begin = atomic_fetch_add(&job->next, chunk)) < job->count;)
        fill(job, begin, job->count - begin < chunk ? job->count : begin + chunk);
    return NULL;
}

/* `box` has at least one dimension and no empty range. `portable` turns the vector extensions off. */
__attribute__((visibility("default"))) void onemesh_philox_fill(void *out, int64_t count, const int64_t *box,
                                                                u64 key, int kind, const Parameters *parameters,
                                                                int threads, int portable) {
    Job job = {generate_portable, kind, *parameters, key, box, out, count, 0};
#ifdef __x86_64__
    if (!portable && __builtin_cpu_supports("avx2")) job.generate = generate_avx2;
#endif
    pthread_t helpers[MAX_THREADS];
    int started = 0;
    while (started + 1 < threads && started < MAX_THREADS && (started + 2) * (int64_t)(2 * CHUNK) <= count &&
           pthread_create(&helpers[started], NULL, take_chunks, &job) == 0)
        started++;
    take_chunks(&job);
    while (started) pthread_join(helpers[--started], NULL);
}
