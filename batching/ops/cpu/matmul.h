// What the matmul's driver (matmul.c) shares with its kernels, one for each way of storing weights.
#pragma once
#include "vectors.h"

enum { PANEL = 32 };  // a panel is the outputs that one call of a kernel computes
enum { BAND = 64 };   // a band is the rows of activations that it computes them for, at most this many
enum { CHUNK = 32 };  // a chunk is the inputs that are quantized with one scale
enum { WIDE = PANEL / LANES };  // vectors in a panel

// A chunk in 8 bits, four to a quad. The sums are of each half and then of both, and are already scaled.
typedef struct { int32_t quads[CHUNK / 4]; float scale, sums[3]; } Chunk8;
// A chunk in 15 bits. Inputs i and i + 8 of each half make a pair. The sums are as above, but not scaled.
typedef struct { int32_t pairs[CHUNK / 2]; float scale, sums[3]; } Chunk15;

// Rows of activations that meet the same weights, in each format that a kernel has asked for.
typedef struct {
    long rows, inputs;
    const float *const *floats;  // [rows]
    Chunk8 *in_8_bits;           // [chunks, rows]
    Chunk15 *in_15_bits;         // [chunks, rows]
} Band;

// Adds the band times `count` outputs of the matrix, from `first` on, to `totals`.
typedef void Kernel(const void *matrix, long first, long count, const Band *band, floats totals[][WIDE]);
// Writes the weights of one output, which is how an embedding is looked up.
typedef void Reader(const void *matrix, long output, long inputs, float *weights);

// A matrix of floats or of ggml's blocks, as strips.c lays it out. A strip is LANES outputs, with one in each lane.
typedef struct {
    const char *data;
    long row_bytes;
    const void *table;  // a codebook of 16 signed bytes, and then any grid (ggml's codebook of vectors)
} Strips;

// Adds two products to each lane: of its two weights, and a pair of a Chunk15.
INLINE ints add_products(ints sum, shorts weights, int32_t pair) {
#if defined __AVX512VNNI__
    return (ints)_mm512_dpwssd_epi32((raw)sum, (raw)weights, V(set1_epi32)(pair));
#elif defined __AVXVNNI__
    return (ints)_mm256_dpwssd_avx_epi32((raw)sum, (raw)weights, V(set1_epi32)(pair));
#else
    sum += (ints)V(madd_epi16)((raw)weights, V(set1_epi32)(pair));
    IN_ORDER(sum);
    return sum;
#endif
}

// Sixteen bits that are the low half of each lane, as fp16.
INLINE floats from_low_halves(ints words) {
#if LANES == 16
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((raw)words));
#else
    __m256i low = (__m256i)(words & 0xFFFF);
    return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
#endif
}

// The largest magnitude in a chunk, in all lanes. Floats are compared as bits, so that a NaN wins.
INLINE __m256 largest_magnitude(const __m256 x[4]) {
    __m256i top = (__m256i)_mm256_set1_ps(1e-30f);
    UNROLLED(i, 4) top = _mm256_max_epi32(top, (__m256i)x[i] & _mm256_set1_epi32(INT32_MAX));
    top = _mm256_max_epi32(top, _mm256_permute2x128_si256(top, top, 1));
    top = _mm256_max_epi32(top, _mm256_shuffle_epi32(top, 0x4E));
    return (__m256)_mm256_max_epi32(top, _mm256_shuffle_epi32(top, 0xB1));
}

// A chunk's 32 integers as signed bytes, in order.
INLINE __m256i as_bytes(const __m256i integers[4]) {
    __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32(integers[0], integers[1]), _mm256_packs_epi32(integers[2], integers[3]));
    return _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}
