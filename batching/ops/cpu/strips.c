// Lays a matrix out in strips of LANES outputs, so that one vector holds the same four bytes of each.
//
// A block's 32-bit words come first, a vector each. Then come any bytes that fill no word, which hold a scale, each in
// a field of its own for all lanes. Nothing is decoded, so a matrix keeps its size.
#include "matmul.h"

typedef struct {
    long threads;
    const char *from;  // [experts * outputs] rows
    char *to;          // [experts, padded] rows
    long experts, outputs, padded, stride, row_bytes, block_bytes, rest_is_last;
} Pack;

// Four words of eight rows.
INLINE void transpose(const char *const rows[8], long at, char *to) {
    __m256i in[4];
    UNROLLED(i, 4) in[i] = _mm256_loadu2_m128i((const void *)(rows[i + 4] + at), (const void *)(rows[i] + at));
    __m256i low[2] = {_mm256_unpacklo_epi32(in[0], in[1]), _mm256_unpacklo_epi32(in[2], in[3])};
    __m256i high[2] = {_mm256_unpackhi_epi32(in[0], in[1]), _mm256_unpackhi_epi32(in[2], in[3])};
    _mm256_storeu_si256((void *)(to + 0 * sizeof(ints)), _mm256_unpacklo_epi64(low[0], low[1]));
    _mm256_storeu_si256((void *)(to + 1 * sizeof(ints)), _mm256_unpackhi_epi64(low[0], low[1]));
    _mm256_storeu_si256((void *)(to + 2 * sizeof(ints)), _mm256_unpacklo_epi64(high[0], high[1]));
    _mm256_storeu_si256((void *)(to + 3 * sizeof(ints)), _mm256_unpackhi_epi64(high[0], high[1]));
}

static void pack_strip(const void *job, long strip) {
    const Pack p = *(const Pack *)job;
    long expert = strip * LANES / p.padded, first = strip * LANES % p.padded;
    long words = p.block_bytes / 4, rest = p.block_bytes % 4;
    long words_at = p.rest_is_last ? 0 : rest, rest_at = p.rest_is_last ? 4 * words : 0;
    const char *rows[LANES];  // padding repeats the last output
    EACH(lane, LANES) rows[lane] = p.from + (expert * p.outputs + MIN(first + lane, p.outputs - 1)) * p.stride;
    // The processor does not follow this many short streams by itself, so the next strip is asked for in order.
    const char *next = rows[LANES - 1] + p.stride;
    for (long block = 0; block < p.row_bytes; block += p.block_bytes) {
        char *to = p.to + (strip * p.row_bytes + block) * LANES;
        for (long start = 0; start < words; start += 4) {
            long word = MIN(start, words - 4);  // the last four overlap those before
            UNROLLED(line, LANES / 4) __builtin_prefetch(next + (block + 4 * word) * LANES + 64 * line, 0, 2);
            UNROLLED(half, LANES / 8) transpose(rows + 8 * half, block + words_at + 4 * word, to + (word * LANES + 8 * half) * 4);
        }
        to += words * sizeof(ints);
        if (rest & 2) UNROLLED(lane, LANES) memcpy(to + 2 * lane, rows[lane] + block + rest_at, 2);
        if (rest & 1) UNROLLED(lane, LANES) to[(rest - 1) * LANES + lane] = rows[lane][block + rest_at + rest - 1];
    }
}

int pack_strips(const Pack *p) {
    long rows = p->experts * p->padded;
    return parallel_for(pack_strip, p, rows / LANES, p->threads, rows * p->row_bytes / 4), 0;
}
