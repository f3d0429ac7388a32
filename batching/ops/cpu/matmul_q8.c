// 15-bit activations times Q8_0. With 8-bit activations, their rounding would cost as much as that of the weights.
#include "matmul.h"

enum { BLOCK_BYTES = 34 * LANES, PAIRS = CHUNK / 2 };
enum { TILE_ROWS = 4, PREFETCH_BYTES = 3072 };  // rows that are multiplied in step

typedef int16_t signed_shorts VECTOR;

// To 16 bits, in the pairs of a Chunk15.
INLINE void unpack_block(const ints *quads, shorts pairs[PAIRS]) {
    UNROLLED(i, 4) {
        ints early = quads[i / 2 * 4 + i % 2], late = quads[i / 2 * 4 + i % 2 + 2];  // eight inputs apart
        ints mixed[2] = {(early & 0xFFFF) | late << 16, (early >> 16 & 0xFFFF) | (late & ~0xFFFF)};
        UNROLLED(j, 2) {
            pairs[4 * i + 2 * j] = (shorts)((signed_shorts)mixed[j] << 8 >> 8);
            pairs[4 * i + 2 * j + 1] = (shorts)((signed_shorts)mixed[j] >> 8);
        }
    }
}

INLINE void add_rows(const shorts pairs[PAIRS], floats scale, const Chunk15 *x, int rows, floats *totals) {
    ints sums[TILE_ROWS] = {0};
    UNROLLED(i, PAIRS) UNROLLED(t, rows) sums[t] = add_products(sums[t], pairs[i], x[t].pairs[i]);
    UNROLLED(t, rows) totals[t * WIDE] = V(fmadd_ps)(V(cvtepi32_ps)((raw)sums[t]) * scale, V(set1_ps)(x[t].scale), totals[t * WIDE]);
}

INLINE void add_strip(const char *block, const Band band, long rows, floats *totals) {
    const Chunk15 *x = band.in_15_bits;
    for (long done = 0; done < band.inputs; done += CHUNK, block += BLOCK_BYTES, x += rows) {
        UNROLLED(line, BLOCK_BYTES / 64 + 1) __builtin_prefetch(block + PREFETCH_BYTES + 64 * line);
        shorts pairs[PAIRS];
        unpack_block((const ints *)block, pairs);
        floats scale = load_floats(block + CHUNK * LANES, FLOAT16, 0);
        long row = 0;
        for (; row + TILE_ROWS <= rows; row += TILE_ROWS) add_rows(pairs, scale, x + row, TILE_ROWS, totals + row * WIDE);
        UNROLLED(rest, TILE_ROWS) if (rest && rest == rows - row) add_rows(pairs, scale, x + row, rest, totals + row * WIDE);
    }
}

void multiply_Q8_0(const void *matrix, long first, long count, const Band *band, floats totals[][WIDE]) {
    const Strips *m = matrix;
    for (long strip = 0; strip * LANES < count; strip++) {
        const char *data = m->data + (first + strip * LANES) * m->row_bytes;
        if (band->rows == 1) add_strip(data, *band, 1, totals[0] + strip);  // whose weights then stay in registers
        else add_strip(data, *band, band->rows, totals[0] + strip);
    }
}

void read_Q8_0(const void *matrix, long output, long inputs, float *out) {
    const Strips *m = matrix;
    long lane = output % LANES;
    EACH(input, inputs) {
        const char *block = m->data + (output - lane) * m->row_bytes + input / CHUNK * BLOCK_BYTES;
        int8_t value = block[input % CHUNK / 4 * sizeof(ints) + 4 * lane + input % 4];
        out[input] = value * _cvtsh_ss(((const uint16_t *)(block + CHUNK * LANES))[lane]);
    }
}
