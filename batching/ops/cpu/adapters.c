// LoRA's low-rank matmuls for one projection, in float32. Inputs are a multiple of 16.
#include "vectors.h"

enum { RANKS = 16, BAND = 16, TILE_ROWS = 4 };  // SLOT_RANKS; tokens for one task; tokens for one reading of a slot
typedef struct {
    long threads;
    const float *x, *down, *up;
    float *out;
    const int32_t *token_owners, *slots, *slot_owners;
    long tokens, listed, inputs, width, x_stride, down_stride, up_stride, out_stride;
} Adapt;

INLINE void add_slot(const Adapt *a, long slot, const long *tokens, int count) {
    const float *down = a->down + slot * a->down_stride, *up = a->up + slot * RANKS * a->up_stride;
    float hidden[TILE_ROWS][RANKS];
    for (long rank = 0; rank < RANKS; rank += 2) {
        floats sums[TILE_ROWS][2] = {0};
        for (long i = 0; i < a->inputs; i += LANES) UNROLLED(t, count) UNROLLED(r, 2)
            sums[t][r] += AT(a->x + tokens[t] * a->x_stride + i) * AT(down + (rank + r) * a->inputs + i);
        UNROLLED(t, count) UNROLLED(r, 2) hidden[t][rank + r] = sum_of(sums[t][r]);
    }
    long i = 0;
    for (; i + 2 * LANES <= a->width; i += 2 * LANES) {
        floats sums[TILE_ROWS][2] = {0};
        EACH(rank, RANKS) UNROLLED(t, count) UNROLLED(v, 2) sums[t][v] += hidden[t][rank] * AT(up + rank * a->up_stride + i + v * LANES);
        UNROLLED(t, count) UNROLLED(v, 2) AT(a->out + tokens[t] * a->out_stride + i + v * LANES) += sums[t][v];
    }
    for (; i < a->width; i++) EACH(t, count) EACH(rank, RANKS) a->out[tokens[t] * a->out_stride + i] += hidden[t][rank] * up[rank * a->up_stride + i];
}

static void adapt_band(const void *job, long band) {
    const Adapt a = *(const Adapt *)job;
    EACH(place, a.listed) {
        long owned[BAND], count = 0, done = 0;
        for (long t = band * BAND; t < MIN(a.tokens, (band + 1) * BAND); t++) if (a.token_owners[t] == a.slot_owners[place]) owned[count++] = t;
        for (; done + TILE_ROWS <= count; done += TILE_ROWS) add_slot(&a, a.slots[place], owned + done, TILE_ROWS);
        UNROLLED(rest, TILE_ROWS) if (rest && rest == count - done) add_slot(&a, a.slots[place], owned + done, rest);
    }
}

int adapt(const Adapt *a) { return parallel_for(adapt_band, a, (a->tokens + BAND - 1) / BAND, a->threads, a->tokens * (a->inputs + a->width)), 0; }
