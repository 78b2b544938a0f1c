/* Each way of storing numbers, to and from float32. formats.py defines the 8-bit ones.

   The loops have no branches that a compiler cannot turn into selects, so they vectorise. */

#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

/* Inlining compiles a function anew for each instruction set. */
#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline))
#define PREFETCH(address) __builtin_prefetch((const void *)(address))
#else
#define INLINE static inline
#define PREFETCH(address)
#endif
/* Without this, clang unrolls a short loop and vectorises the loop around it, with slow gathers. */
#if defined(__clang__)
#define KEEP_LOOP _Pragma("clang loop unroll(disable) vectorize_width(16)")
#elif defined(__GNUC__)
#define KEEP_LOOP _Pragma("GCC unroll 8")
#else
#define KEEP_LOOP
#endif
#define EACH(i, count) for (int i = 0; i < (count); i++)

enum { FLOAT32, BFLOAT16, FLOAT16 }; /* In the order of DTYPES in job.py. */
enum {
    BLOCK = 32,
    TILE = 256, /* No function here takes more elements. */
    INFINITE = 0x7F800000,
    LARGEST_BFLOAT16 = 0x7F7F0000,
    SMALLEST_NORMAL = 0x00800000,
    SMALLEST_NORMAL_FLOAT16 = 113 << 23,
    REBIAS = 112 << 23, /* Moves a float32's exponent to a float16's. */
};

INLINE uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* The bits of the absolute value. They are ordered as the values are, with NaN above infinity. */
INLINE int32_t size_of(float value) { return bits_of(value) & 0x7FFFFFFF; }
INLINE int32_t least(int32_t a, int32_t b) { return a < b ? a : b; }
INLINE int32_t greatest(int32_t a, int32_t b) { return a > b ? a : b; }

/* ---- Half precision, in the low 16 bits of a word. Rounding is to nearest, and ties go to even. */

INLINE float from_half(uint32_t half, int dtype) {
    if (dtype == BFLOAT16) return float_of(half << 16);
    int32_t code = half & 0x7FFF;
    uint32_t normal = (code << 13) + (code >= 0x7C00 ? 2 * REBIAS : REBIAS), small = bits_of(code * 0x1p-24f);
    return float_of((code < 0x400 ? small : normal) | (half & 0x8000) << 16);
}

INLINE uint32_t to_half(float value, int dtype) {
    uint32_t bits = bits_of(value);
    int32_t size = size_of(value);
    if (dtype == BFLOAT16) return (size > INFINITE ? 0x7FC00000 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    int32_t normal = least((size - REBIAS + 0xFFF + (size >> 13 & 1)) >> 13, 0x7C00);
    int32_t small = bits_of(float_of(size) + 0.5f) - bits_of(0.5f); /* The sum's last place is 2^-24. */
    return (size > INFINITE ? 0x7E00 : size < SMALLEST_NORMAL_FLOAT16 ? small : normal) | (bits >> 16 & 0x8000);
}

INLINE void widen(float *restrict values, const uint16_t *restrict halves, int dtype, int count) {
    EACH(i, count) values[i] = from_half(halves[i], dtype);
}

/* ---- Random bits */

INLINE uint32_t mix(uint32_t word) {
    word = (word ^ word >> 16) * 0x21F0AAADu;
    word = (word ^ word >> 15) * 0x735A2D97u;
    return word ^ word >> 15;
}

INLINE float next_count(float step) {
    float count = step < 0x1p24f ? step + 1 : float_of(bits_of(step) + 1);
    return isfinite(count) ? count : 0x1p24f;
}

INLINE uint32_t seed_of(float step) {
    return mix(step < 0x1p24f ? (uint32_t)(int64_t)step : bits_of(step) - bits_of(0x1p24f) + (1 << 24));
}

/* ---- A half weight with 8 extra bits */

INLINE void decode_weights(float *restrict values, const uint16_t *restrict halves, const int8_t *restrict extra_bits,
                           int dtype, int count) {
    EACH(i, count) {
        uint32_t half = halves[i];
        int32_t whole = half & 0x7FFF, extra = extra_bits[i], infinite = dtype == BFLOAT16 ? 0x7F80 : 0x7C00;
        int32_t code = greatest((whole << 8) + (extra & -(whole < infinite)), 0);
        uint32_t normal = (code << 5) + (whole < infinite ? REBIAS : 2 * REBIAS), small = bits_of(code * 0x1p-32f);
        uint32_t size = dtype == BFLOAT16 ? (uint32_t)code << 8 : code < 1 << 18 ? small : normal;
        values[i] = float_of(size | (half & 0x8000) << 16);
    }
}

INLINE void encode_weights(const float *restrict values, uint16_t *restrict halves, int8_t *restrict extra_bits,
                           const uint32_t *restrict random, int dtype, int count) {
    EACH(i, count) {
        int32_t size = size_of(values[i]), noise = random[i] & 0xFF, code;
        if (dtype == BFLOAT16) {
            code = (least(size, INFINITE) + noise) >> 8;
        } else {
            int32_t small = ((int32_t)(float_of(least(size, SMALLEST_NORMAL_FLOAT16)) * 0x1p40f) + noise) >> 8;
            int32_t normal = (least(size, bits_of(0x1p16f)) - REBIAS + (noise >> 3)) >> 5;
            code = size < SMALLEST_NORMAL_FLOAT16 ? small : normal;
        }
        code = size > INFINITE ? 0x7FFF00 : code; /* NaN in both dtypes. */
        halves[i] = (code + 128) >> 8 | (bits_of(values[i]) >> 16 & 0x8000);
        extra_bits[i] = (int8_t)code;
    }
}

/* ---- 8-bit moments: `is_signed` for the first, and not for the second. `values` has room for whole blocks. */

INLINE float level(float code, int is_signed) { return is_signed ? code * code : (code * code) * (code * code); }

INLINE void decode_moments(float *restrict values, const uint8_t *restrict codes, const uint16_t *restrict scales,
                           int is_signed, int count) {
    int blocks = (count + BLOCK - 1) / BLOCK;
    float unit = 1 / level(is_signed ? 127 : 255, is_signed);
    EACH(i, count) {
        float code = is_signed ? (int8_t)codes[i] : codes[i];
        values[i] = (is_signed ? code * fabsf(code) : level(code, is_signed)) * unit;
    }
    for (int i = count; i < blocks * BLOCK; i++) values[i] = 0;
    EACH(block, blocks) {
        float scale = from_half(scales[block], BFLOAT16);
        KEEP_LOOP EACH(i, BLOCK) values[block * BLOCK + i] *= scale;
    }
}

INLINE void encode_moments(const float *restrict values, uint8_t *restrict codes, uint16_t *restrict scales,
                           const uint32_t *restrict random, int is_signed, int count) {
    int blocks = (count + BLOCK - 1) / BLOCK, top = is_signed ? 127 : 255;
    _Alignas(64) int32_t peaks[TILE / BLOCK];
    _Alignas(64) float inverses[TILE / BLOCK], targets[TILE];
    EACH(block, blocks) {
        int32_t peak = 0;
        KEEP_LOOP EACH(i, BLOCK) peak = greatest(peak, size_of(values[block * BLOCK + i]));
        peaks[block] = peak;
    }
    EACH(block, blocks) {
        scales[block] = (least(greatest(peaks[block], SMALLEST_NORMAL), LARGEST_BFLOAT16) + 0xFFFF) >> 16;
        inverses[block] = 1 / from_half(scales[block], BFLOAT16);
    }
    EACH(block, blocks) KEEP_LOOP EACH(j, BLOCK) {
        int i = block * BLOCK + j;
        targets[i] = float_of(least(size_of(values[i]), LARGEST_BFLOAT16)) * inverses[block] * level(top, is_signed);
    }
    EACH(i, count) {
        int32_t below = least((int32_t)(is_signed ? sqrtf(targets[i]) : sqrtf(sqrtf(targets[i]))), top - 1);
        float code = below, low = level(code, is_signed), high = level(code + 1, is_signed);
        /* (12 random bits + 0.5) / 4096, made by placing them in the fraction of 1. */
        float chance = float_of(((is_signed ? random[i] << 3 : random[i] >> 9) & 0x7FF800) | 0x3F800400) - 1;
        int32_t rounded = below + (targets[i] - low > chance * (high - low));
        /* A second moment that rounded to 0 would make the next step enormous. */
        codes[i] = is_signed ? (values[i] < 0 ? -rounded : rounded) : greatest(rounded, least(size_of(values[i]), 1));
    }
}
