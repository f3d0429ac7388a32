// Vectors, and what differs between instruction sets.
#pragma once
#include <immintrin.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define EACH(i, count) for (long i = 0; i < (count); i++)
#define UNROLLED(i, count) _Pragma("GCC unroll 16") EACH(i, count)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

#ifdef __AVX512BW__
#define LANES 16
#define V(name) _mm512_##name
typedef __m512i raw;
#define FROM_16_BITS(kind, at) V(kind)(_mm256_loadu_si256((const void *)(at)))
#define ANY(mask) _mm512_test_epi32_mask((raw)(mask), (raw)(mask))
#else
#define LANES 8
#define V(name) _mm256_##name
typedef __m256i raw;
#define FROM_16_BITS(kind, at) V(kind)(_mm_loadu_si128((const void *)(at)))
#define ANY(mask) _mm256_movemask_epi8((raw)(mask))
#endif

#define VECTOR __attribute__((vector_size(4 * LANES), aligned(1), may_alias))
typedef float floats VECTOR;
typedef int32_t ints VECTOR;
typedef uint16_t shorts VECTOR;
typedef uint8_t bytes VECTOR;
#define AT(address) (*(floats *)(address))
// Or the compiler puts off the additions to this sum, and runs out of registers.
#define IN_ORDER(sum) __asm__("" : "+v"(sum))

enum { FLOAT32, FLOAT16, BFLOAT16, UINT8, NUMBER_TYPES };

INLINE long float_bytes(int type) { return type == FLOAT32 ? 4 : type == UINT8 ? 1 : 2; }

// LANES numbers of a type, from number `at` on.
INLINE floats load_floats(const char *data, int type, long at) {
    if (type == FLOAT32) return AT(data + 4 * at);
    if (type == FLOAT16) return FROM_16_BITS(cvtph_ps, data + 2 * at);
    if (type == BFLOAT16) return (floats)((ints)FROM_16_BITS(cvtepu16_epi32, data + 2 * at) << 16);
    __m128i small = {0};
    memcpy(&small, data + at, LANES);
    return V(cvtepi32_ps)(V(cvtepu8_epi32)(small));
}

static const int32_t COUNTING[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// The sums of adjacent lanes of a, then those of b.
INLINE floats fold(floats a, floats b) {
#if LANES == 16
    ints even = 2 * *(const ints *)COUNTING;
    return V(permutex2var_ps)(a, (raw)even, b) + V(permutex2var_ps)(a, (raw)(even + 1), b);
#else
    return (floats)V(permute4x64_epi64)((raw)V(hadd_ps)(a, b), 0xD8);
#endif
}

INLINE float sum_of(floats x) {
    UNROLLED(round, __builtin_ctz(LANES)) x = fold(x, x);
    return x[0];
}

// In this order of arguments, a NaN in x comes through.
INLINE floats clamp(floats x, float low, float high) { return V(min_ps)(V(set1_ps)(high), V(max_ps)(V(set1_ps)(low), x)); }

// 2^n * e^rest, with Taylor's series for the rest. The limits keep it clear of subnormal numbers, which are slow.
INLINE floats exponential(floats x) {
    x = clamp(x, -60, 60);
    ints n = (ints)V(cvtps_epi32)(x * (float)M_LOG2E);
    floats rest = x - V(cvtepi32_ps)((raw)n) * (float)M_LN2, series = V(set1_ps)(1);
    UNROLLED(i, 6) series = 1 + series * (rest * (1.0f / (6 - i)));
    return series * (floats)((n + 127) << 23);
}

// What a kernel returns. calls.py raises for all but the first.
enum { DONE, NO_MEMORY, BAD_INDEX };

// Shares items among the threads. `cycles` is a rough cost of them all.
typedef void Task(const void *job, long item);
void parallel_for(Task *task, const void *job, long items, long threads, long cycles);
