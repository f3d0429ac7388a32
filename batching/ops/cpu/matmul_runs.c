// 15-bit activations times the weights of GPTQ, AWQ, EXL2 and the like, as 16-bit integers. runs.py lays them out.
//
// A run is a range of a matrix's inputs that have one bit width and one group size.
#include "matmul.h"

enum { PAIRS = CHUNK / 2, TILE_ROWS = 8 / WIDE };  // TILE_ROWS rows' sums are in registers at once
enum { PREFETCH_BYTES = 2048 };

typedef struct { const char *data; long type, rows; } Table;  // [panels, rows, PANEL]
// A matrix is a list of these, which ends with one of no chunks.
typedef struct {
    long chunks, bits, group, unit_exponent;
    const shorts *words, *codebook;
    Table scales, zeros;
} Run;

INLINE void times_row(floats out[WIDE], const Table *table, long panel, long row) {
    long at = (panel * table->rows + row) * PANEL;
    UNROLLED(type, NUMBER_TYPES) if (type == table->type) {
        __builtin_prefetch(table->data + (at + 8 * PANEL) * float_bytes(type));
        UNROLLED(v, WIDE) out[v] *= load_floats(table->data, type, at + v * LANES);
    }
}

typedef struct { long threads; ints *words; long chunks, bits; } Chunks;  // [chunks, bits, PANEL]

// In place, from one bit stream of 32 fields for each output to two of 16, in the halves of its words. Eight fields are `bits` bytes.
static void interleave_chunk(const void *job, long chunk) {
    long bits = ((const Chunks *)job)->bits;
    ints *words = ((const Chunks *)job)->words + chunk * bits * WIDE, moved[8][WIDE] = {0};
    EACH(eight, 4) EACH(byte, bits) UNROLLED(v, WIDE) {
        int from = eight * bits + byte, to = eight / 2 * bits + byte;
        moved[to / 2][v] |= (words[from / 4 * WIDE + v] >> from % 4 * 8 & 255) << (int)(eight % 2 * 16 + to % 2 * 8);
    }
    memcpy(words, moved, bits * sizeof *moved);
}

int interleave(const Chunks *c) { return parallel_for(interleave_chunk, c, c->chunks, c->threads, 200 * c->chunks), 0; }

// Each 16-bit lane is a bit stream of 16 fields.
INLINE shorts field(const shorts *words, int bits, int pair, int v) {
    int word = pair * bits / 16, shift = pair * bits % 16;
    shorts fields = words[word * WIDE + v] >> shift;
    if (shift + bits > 16) fields |= words[(word + 1) * WIDE + v] << (16 - shift);
    if (shift + bits != 16) fields &= (uint16_t)((1 << bits) - 1);
    return fields;
}

// A codebook is 64 bytes that repeat its 16 low bytes, and the same of its high bytes. FP8's holds the exponents.
INLINE shorts decode(shorts fields, const shorts *codebook, long bits) {
    shorts index = fields >> (bits == 8 ? 3 : 0) & 15;
    shorts value = (shorts)V(shuffle_epi8)((raw)codebook[0], (raw)(index | 0x8000));
    value |= (shorts)V(shuffle_epi8)((raw)codebook[16 / LANES], (raw)(index << 8 | 0x80));
    if (bits != 8) return value;
    shorts mantissa = (shorts)V(min_epu16)((raw)(fields & 127), (raw)((fields & 7) | 8)), positive = (fields >> 7) - 1;
    return (shorts)V(mulhrs_epi16)((raw)(((mantissa << 8) ^ positive) - positive), (raw)value);
}

// A weight is its integer * scale - offset.
typedef struct { floats scales[WIDE], offsets[WIDE]; } Group;

INLINE Group read_group(const Run *run, long panel, long group, float unit) {
    Group g;
    UNROLLED(v, WIDE) g.scales[v] = V(set1_ps)(unit);
    times_row(g.scales, &run->scales, panel, group);
    float middle = run->zeros.data ? 1 : run->codebook ? 0 : 1 << (run->bits - 1);
    UNROLLED(v, WIDE) g.offsets[v] = g.scales[v] * middle;
    if (run->zeros.data) times_row(g.offsets, &run->zeros, panel, group);
    return g;
}

INLINE void accumulate(const shorts *words, int bits, const Group *g, int half, int pairs, const Chunk15 *x, int tokens, floats totals[][WIDE]) {
    ints sums[TILE_ROWS][WIDE] = {0};
    UNROLLED(i, pairs) UNROLLED(t, tokens) UNROLLED(v, WIDE)
        sums[t][v] = add_products(sums[t][v], field(words, bits, 8 * half + i, v), x[t].pairs[8 * half + i]);
    UNROLLED(t, tokens) UNROLLED(v, WIDE) {
        floats offset = g->offsets[v] * x[t].sums[pairs == PAIRS ? 2 : half];
        // Fused by name, or the compiler might fuse other products for a lone token than for a tile.
        floats unscaled = V(fmsub_ps)(V(cvtepi32_ps)((raw)sums[t][v]), g->scales[v], offset);
        totals[t][v] = V(fmadd_ps)(unscaled, V(set1_ps)(x[t].scale), totals[t][v]);
    }
}

// A chunk goes in two parts where the groups need it. A lone token's weights are unpacked in registers, others' into a tile.
INLINE void add_run(const Run *run, long panel, const Chunk15 *x, long tokens, int parts, int lone, floats totals[][WIDE]) {
    shorts tile[PAIRS * WIDE] __attribute__((aligned(64)));
    const shorts *words = run->words + panel * run->chunks * run->bits * WIDE;
    float unit = ldexpf(1, run->unit_exponent);
    Group g = {0};
    for (long chunk = 0, group = 0; chunk < run->chunks; chunk++, words += run->bits * WIDE, x += tokens) UNROLLED(half, parts) {
        if (chunk * CHUNK + half * CHUNK / 2 == group * run->group) g = read_group(run, panel, group++, unit);
        UNROLLED(bits, 9) if (bits > 1 && bits == run->bits) {
            if (!half) UNROLLED(line, 2 * bits) __builtin_prefetch((const char *)words + PREFETCH_BYTES + 64 * line);
            if (lone) accumulate(words, bits, &g, half, PAIRS / parts, x, 1, totals);
            else if (!half) UNROLLED(pair, PAIRS) UNROLLED(v, WIDE) tile[pair * WIDE + v] = field(words, bits, pair, v);
        }
        if (lone) continue;
        if (run->codebook && !half) EACH(i, PAIRS * WIDE) tile[i] = decode(tile[i], run->codebook, run->bits);
        long t = 0;
        for (; t + TILE_ROWS <= tokens; t += TILE_ROWS) accumulate(tile, 16, &g, half, PAIRS / parts, x + t, TILE_ROWS, totals + t);
        for (; t < tokens; t++) accumulate(tile, 16, &g, half, PAIRS / parts, x + t, 1, totals + t);
    }
}

void multiply_runs(const void *matrix, long first, long count, const Band *band, floats totals[][WIDE]) {
    const Chunk15 *x = band->in_15_bits;
    for (const Run *run = matrix; run->chunks; x += run->chunks * band->rows, run++)
        UNROLLED(halved, 2) UNROLLED(lone, 2) if (halved == !!(run->group % CHUNK) && lone == (band->rows == 1 && !run->codebook))
            add_run(run, first / PANEL, x, band->rows, 1 + halved, lone, totals);
}
