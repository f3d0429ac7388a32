// Float32 activations times weights in F32, F16 or BF16, which are converted in registers.
#include "matmul.h"

enum { TILE_ROWS = 6, TILE_STRIPS = 16 / LANES, PREFETCH_BYTES = 1024 };  // rows in registers; strips, for few rows

// Two inputs of a strip. In 16 bits they share a lane of the strip, and so end up in adjacent lanes.
INLINE void read_pair(const char *strip, int type, long pair, floats weights[2]) {
    UNROLLED(i, 2) weights[i] = load_floats(strip, type, (2 * pair + i) * LANES);
}

INLINE void add_tile(const Strips *m, int type, long first, int strips, const Band *band, long row, int rows, floats *totals) {
    const char *data = m->data + first * m->row_bytes;
    long pair_bytes = 2 * LANES * float_bytes(type), strip_bytes = LANES * m->row_bytes;
    floats sums[TILE_ROWS][TILE_STRIPS][2] = {0};
    const float *x[TILE_ROWS];
    UNROLLED(t, rows) x[t] = band->floats[row + t];
    for (long pair = 0, pairs = band->inputs / 2; pair < pairs; pair++) UNROLLED(s, strips) {
        floats weights[2];
        read_pair(data + s * strip_bytes, type, pair, weights);
        __builtin_prefetch(data + s * strip_bytes + pair * pair_bytes + PREFETCH_BYTES);
        UNROLLED(t, rows) UNROLLED(i, 2) {
            double both;
            memcpy(&both, x[t] + 2 * pair, sizeof both);
            floats input = (floats)V(set1_pd)(both);
            if (type == FLOAT32) input = V(set1_ps)(x[t][2 * pair + i]);
            sums[t][s][i] = V(fmadd_ps)(weights[i], input, sums[t][s][i]);
        }
    }
    UNROLLED(t, rows) UNROLLED(s, strips) {
        floats *sum = sums[t][s];
        if (type == FLOAT32) totals[(row + t) * WIDE + s] += sum[0] + sum[1];
        else totals[(row + t) * WIDE + s] += fold(sum[0], sum[1]);
    }
}

INLINE void multiply_floats(const Strips *m, int type, long first, long count, const Band *band, floats totals[][WIDE]) {
    for (long done = 0; done < count; done += 16) {
        floats *own = totals[0] + done / LANES;
        long row = band->rows / TILE_ROWS * TILE_ROWS, left = band->rows - row;
        EACH(s, TILE_STRIPS) {
            for (long tile_rows = 0; tile_rows < row; tile_rows += TILE_ROWS) add_tile(m, type, first + done + s * LANES, 1, band, tile_rows, TILE_ROWS, own + s);
            UNROLLED(rows, TILE_ROWS) if (rows > 2 && rows == left) add_tile(m, type, first + done + s * LANES, 1, band, row, rows, own + s);
        }
        // So few sums would wait for each other, without a second strip beside them.
        UNROLLED(rows, 3) if (rows && rows == left) add_tile(m, type, first + done, TILE_STRIPS, band, row, rows, own);
    }
}

INLINE void read_floats(const Strips *m, int type, long output, long inputs, float *out) {
    long lane = output % LANES;
    EACH(pair, inputs / 2) {
        floats weights[2];
        read_pair(m->data + (output - lane) * m->row_bytes, type, pair, weights);
        UNROLLED(i, 2) out[2 * pair + i] = type == FLOAT32 ? weights[i][lane] : weights[2 * lane / LANES][(2 * lane + i) % LANES];
    }
}

#define KERNELS(name, type)                                                                                 \
    void multiply_##name(const void *m, long first, long count, const Band *band, floats totals[][WIDE]) { \
        multiply_floats(m, type, first, count, band, totals);                                               \
    }                                                                                                       \
    void read_##name(const void *m, long output, long inputs, float *out) { read_floats(m, type, output, inputs, out); }

KERNELS(F32, FLOAT32)
KERNELS(F16, FLOAT16)
KERNELS(BF16, BFLOAT16)
