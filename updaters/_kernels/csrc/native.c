/* The two passes on the CPU. reference.py defines what they compute, and native.py calls them.

   Threads take chunks of a tensor. A chunk goes tile by tile through short loops, which keep the tile in the first
   cache. Only correctly rounded operations are used, in a fixed order and with no fused multiply-add, so that all
   instruction sets and all numbers of threads give the same bits. */

#include <stdlib.h>

#include "export.h"
#include "formats.h"

enum { CHUNK = 131072, WORTH_THREADS = 32768, STREAMS = 4, LANES = 16 };

/* A row of table.py. An address is NULL where there is no such tensor. */
typedef struct {
    int64_t first_chunk, count;
    void *weight;
    const void *grad;
    float *step;
    void *exp_avg, *exp_avg_sq;
    float *max_exp_avg_sq, *master;
    int8_t *extra_bits;
    uint16_t *exp_avg_scale, *exp_avg_sq_scale;
    float *ema;
    int64_t dtype, grad_dtype, first_step, model_write_wins, maximize, nesterov, scalars_on_gpu[3];
    double lr, divisor, beta1, beta2, gain1, gain2, eps, l2_decay, decoupled_decay, min_spread, ema_rate;
    int64_t spare[6];
} Job;

/* ---- The norm */

/* In float64, the square of a float32 is exact, and neither overflows nor vanishes. */
INLINE double square_at(const void *data, int dtype, int at) {
    double value = dtype == FLOAT32 ? ((const float *)data)[at] : from_half(((const uint16_t *)data)[at], dtype);
    return value * value;
}

/* A core reads memory faster at several places at once than at one. */
INLINE double sum_squares(const void *data, int dtype, int count) {
    double sums[STREAMS][LANES] = {{0}}, sum = 0;
    int length = count / (STREAMS * LANES) * LANES;
    for (int at = 0; at < length; at += LANES) EACH(stream, STREAMS) {
        PREFETCH((uintptr_t)data + (stream * length + at) * (dtype == FLOAT32 ? 4 : 2) + 1024);
        KEEP_LOOP EACH(i, LANES) sums[stream][i] += square_at(data, dtype, stream * length + at + i);
    }
    for (int at = STREAMS * length; at < count; at++) sum += square_at(data, dtype, at);
    EACH(stream, STREAMS) EACH(i, LANES) sum += sums[stream][i];
    return sum;
}

INLINE double norm_chunk(const void *data, int dtype, int64_t start, int count) {
    if (dtype == FLOAT32) return sum_squares((const float *)data + start, FLOAT32, count);
    const uint16_t *halves = (const uint16_t *)data + start;
    return dtype == BFLOAT16 ? sum_squares(halves, BFLOAT16, count) : sum_squares(halves, FLOAT16, count);
}

/* ---- The step */

/* What is the same for all elements of a job. It is worked out in float64. */
typedef struct {
    float unscale[2]; /* Two factors, because their product can lie beyond float32's range. */
    float shrink, decay, lr, beta1, beta2, gain1, gain2, correction2, eps, min_spread, ema_rate;
    uint32_t seed;
} Factors;

static Factors factors_of(const Job *job) {
    double step = job->step ? *job->step : 0;
    int exponent = 0;
    if (isfinite(job->divisor)) frexp(job->divisor, &exponent);
    double power_of_two = ldexp(1, -exponent / 2);
    return (Factors){
        .unscale = {(job->maximize ? -1 : 1) / job->divisor / power_of_two, power_of_two},
        .shrink = 1 - job->lr * job->decoupled_decay,
        .decay = job->l2_decay,
        .lr = job->exp_avg_sq ? job->lr / (1 - pow(job->beta1, step)) : job->lr,
        .beta1 = job->beta1,
        .beta2 = job->beta2,
        .gain1 = job->gain1,
        .gain2 = job->gain2,
        .correction2 = job->exp_avg_sq ? 1 / sqrt(1 - pow(job->beta2, step)) : 1,
        .eps = job->eps,
        .min_spread = job->min_spread,
        .ema_rate = job->ema_rate,
        .seed = seed_of(step),
    };
}

/* As torch's, which is exact at both ends. */
INLINE float interpolate(float from, float to, float share) {
    return (share < 0.5f ? from : to) + (share < 0.5f ? share : share - 1) * (to - from);
}

/* NaN in `b` comes through. */
INLINE float larger(float a, float b) { return a > b ? a : b; }

INLINE float gradient(float scaled, float weight, Factors f) {
    float grad = scaled * f.unscale[0] * f.unscale[1];
    return f.decay != 0 ? grad + f.decay * weight : grad;
}

INLINE void adam(float *restrict weight, const float *restrict grad, float *restrict mean, float *restrict square,
                 float *restrict peak, int amsgrad, int bounded, Factors f, int count) {
    EACH(i, count) {
        float g = gradient(grad[i], weight[i], f);
        float m = mean[i] = interpolate(mean[i], g, f.gain1);
        float v = square[i] = f.beta2 * square[i] + f.gain2 * g * g;
        if (amsgrad) v = peak[i] = larger(peak[i], v);
        float spread = bounded ? larger(fabsf(m) * f.min_spread, sqrtf(v)) : sqrtf(v);
        weight[i] = weight[i] * f.shrink - f.lr * (m / (spread * f.correction2 + f.eps));
    }
}

INLINE void sgd(float *restrict weight, const float *restrict grad, float *restrict momentum, int is_new, int nesterov,
                Factors f, int count) {
    EACH(i, count) {
        float g = gradient(grad[i], weight[i], f);
        float m = momentum[i] = is_new ? g : f.beta1 * momentum[i] + f.gain1 * g;
        weight[i] = weight[i] * f.shrink - f.lr * (nesterov ? g + f.beta1 * m : m);
    }
}

INLINE void read_half_weight(float *restrict weight, const Job *job, int64_t at, int dtype, int count) {
    const uint16_t *restrict halves = (uint16_t *)job->weight + at;
    if (job->extra_bits) decode_weights(weight, halves, job->extra_bits + at, dtype, count);
    else if (job->model_write_wins) EACH(i, count) {
        float written = from_half(halves[i], dtype);
        weight[i] = from_half(to_half(weight[i], dtype), dtype) == written ? weight[i] : written;
    }
}

INLINE void write_half_weight(const float *restrict weight, const Job *job, int64_t at, const uint32_t *random,
                              int dtype, int count) {
    uint16_t *restrict halves = (uint16_t *)job->weight + at;
    if (job->extra_bits) encode_weights(weight, halves, job->extra_bits + at, random, dtype, count);
    else EACH(i, count) halves[i] = to_half(weight[i], dtype);
}

INLINE void step_tile(const Job *job, Factors f, int64_t at, int count) {
    /* What is stored in float32 is stepped in place, and all else in these buffers. */
    _Alignas(64) float grads[TILE], weights[TILE], means[TILE], squares[TILE];
    _Alignas(64) uint32_t random[TILE];
    int narrow = job->exp_avg_scale != NULL, is_adam = job->exp_avg_sq != NULL;
    const float *grad = job->grad_dtype == FLOAT32 ? (const float *)job->grad + at : grads;
    float *weight = job->extra_bits ? weights : (job->master ? job->master : (float *)job->weight) + at;
    float *mean = narrow || !job->exp_avg ? means : (float *)job->exp_avg + at;
    float *square = narrow || !is_adam ? squares : (float *)job->exp_avg_sq + at;

    if (job->grad_dtype == BFLOAT16) widen(grads, (const uint16_t *)job->grad + at, BFLOAT16, count);
    if (job->grad_dtype == FLOAT16) widen(grads, (const uint16_t *)job->grad + at, FLOAT16, count);
    if (job->dtype == BFLOAT16) read_half_weight(weight, job, at, BFLOAT16, count);
    if (job->dtype == FLOAT16) read_half_weight(weight, job, at, FLOAT16, count);
    if (narrow) decode_moments(means, (uint8_t *)job->exp_avg + at, job->exp_avg_scale + at / BLOCK, 1, count);
    if (narrow && is_adam)
        decode_moments(squares, (uint8_t *)job->exp_avg_sq + at, job->exp_avg_sq_scale + at / BLOCK, 0, count);

    if (!job->exp_avg) sgd(weight, grad, mean, 1, 0, f, count);
    else if (!is_adam) sgd(weight, grad, mean, job->first_step, job->nesterov, f, count);
    else if (narrow) adam(weight, grad, mean, square, NULL, 0, 1, f, count);
    else if (job->max_exp_avg_sq) adam(weight, grad, mean, square, job->max_exp_avg_sq + at, 1, 0, f, count);
    else adam(weight, grad, mean, square, NULL, 0, 0, f, count);

    if (narrow || job->extra_bits) EACH(i, count) random[i] = mix((uint32_t)at + f.seed + i);
    if (narrow) encode_moments(means, (uint8_t *)job->exp_avg + at, job->exp_avg_scale + at / BLOCK, random, 1, count);
    if (narrow && is_adam)
        encode_moments(squares, (uint8_t *)job->exp_avg_sq + at, job->exp_avg_sq_scale + at / BLOCK, random, 0, count);
    if (job->dtype == BFLOAT16) write_half_weight(weight, job, at, random, BFLOAT16, count);
    if (job->dtype == FLOAT16) write_half_weight(weight, job, at, random, FLOAT16, count);
    if (job->ema) {
        float *restrict ema = job->ema + at;
        EACH(i, count) ema[i] = interpolate(ema[i], weight[i], f.ema_rate);
    }
}

INLINE void step_chunk(const Job *job, Factors f, int64_t start, int count) {
    for (int done = 0; done < count; done += TILE) step_tile(job, f, start + done, least(TILE, count - done));
}

/* ---- Instruction sets, numbered as in native.py */

#define COMPILE(name, attributes) \
    attributes static double norm_##name(const void *data, int dtype, int64_t start, int count) { \
        return norm_chunk(data, dtype, start, count); \
    } \
    attributes static void step_##name(const Job *job, Factors f, int64_t start, int count) { \
        step_chunk(job, f, start, count); \
    }

COMPILE(baseline, )
#if defined(__x86_64__) && defined(__GNUC__)
COMPILE(avx2, __attribute__((target("avx2"))))
COMPILE(avx512, __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl"))))
#define CHOOSE(pass, set) ((set) == 2 ? pass##_avx512 : (set) == 1 ? pass##_avx2 : pass##_baseline)
#define HAS(feature) __builtin_cpu_supports(feature)
#else
#define CHOOSE(pass, set) pass##_baseline
#define HAS(feature) 0
#endif

EXPORT int updaters_best_instruction_set(void) {
    return HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl") ? 2 : HAS("avx2") ? 1 : 0;
}

/* ---- Sharing out the work */

/* This is GOMP_parallel of the OpenMP runtime that torch has loaded, so the threads are torch's with any compiler. */
typedef void Parallel(void (*work)(void *), void *argument, unsigned threads, unsigned flags);

typedef struct {
    int64_t start;
    int row, count;
    double sum;
} Chunk;

typedef struct {
    const void *rows; /* The jobs of a step, or the addresses of a norm's tensors. */
    int dtype, set;
    Chunk *chunks;
    int64_t length, taken;
} Work;

static int64_t take_chunk(Work *work) {
#ifdef __GNUC__
    return __atomic_fetch_add(&work->taken, 1, __ATOMIC_RELAXED);
#else
    return work->taken++; /* This compiler's platform has no `Parallel`. */
#endif
}

/* Returns the number of elements. `work->chunks` is NULL if memory ran out. */
static int64_t cut_into_chunks(Work *work, const int64_t *counts, size_t stride, int rows) {
    int64_t elements = 0;
    EACH(row, rows) elements += counts[row * stride];
    work->chunks = malloc((elements / CHUNK + rows + 1) * sizeof(Chunk));
    if (work->chunks) EACH(row, rows) {
        int64_t count = counts[row * stride];
        for (int64_t start = 0; start < count; start += CHUNK)
            work->chunks[work->length++] = (Chunk){start, row, count - start < CHUNK ? count - start : CHUNK, 0};
    }
    return elements;
}

static void norm_chunks(void *argument) {
    Work *work = argument;
    for (int64_t i; (i = take_chunk(work)) < work->length;) {
        Chunk *chunk = &work->chunks[i];
        const void *data = (const void *)(intptr_t)((const int64_t *)work->rows)[chunk->row];
        chunk->sum = CHOOSE(norm, work->set)(data, work->dtype, chunk->start, chunk->count);
    }
}

/* It goes backwards, since the gradients that the norm read last are still in the cache. */
static void step_chunks(void *argument) {
    Work *work = argument;
    for (int64_t i; (i = take_chunk(work)) < work->length;) {
        const Chunk *chunk = &work->chunks[work->length - 1 - i];
        const Job *job = (const Job *)work->rows + chunk->row;
        CHOOSE(step, work->set)(job, factors_of(job), chunk->start, chunk->count);
    }
}

EXPORT int updaters_row_size(void) { return sizeof(Job); }

/* Both passes return 0, and have changed nothing, if memory ran out. `parallel` may be NULL.
   The norms' table has all sizes, and then all addresses. */
EXPORT int updaters_norms(const int64_t *table, int rows, int dtype, double *norms, Parallel *parallel, int threads,
                          int set) {
    Work work = {.rows = table + rows, .dtype = dtype, .set = set};
    int64_t elements = cut_into_chunks(&work, table, 1, rows);
    if (!work.chunks) return 0;
    parallel && elements > WORTH_THREADS ? parallel(norm_chunks, &work, threads, 0) : norm_chunks(&work);
    EACH(row, rows + 1) norms[row] = 0;
    for (int64_t i = 0; i < work.length; i++) norms[work.chunks[i].row] += work.chunks[i].sum;
    EACH(row, rows) norms[rows] += norms[row];
    EACH(row, rows + 1) norms[row] = sqrt(norms[row]);
    free(work.chunks);
    return 1;
}

EXPORT int updaters_step(const Job *jobs, int rows, Parallel *parallel, int threads, int set) {
    Work work = {.rows = jobs, .set = set};
    int64_t elements = cut_into_chunks(&work, &jobs->count, sizeof *jobs / 8, rows);
    if (!work.chunks) return 0;
    for (const Job *job = jobs; job < jobs + rows; job++)
        if (job->step) *job->step = job->exp_avg_scale || job->extra_bits ? next_count(*job->step) : *job->step + 1;
    parallel && elements > WORTH_THREADS ? parallel(step_chunks, &work, threads, 0) : step_chunks(&work);
    free(work.chunks);
    return 1;
}
