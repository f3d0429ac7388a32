// EXL3: the two Hadamard transforms, and between them 15-bit activations times a trellis, decoded to 16-bit integers.
//
// ops/trellis.py describes the format, and trellis.py here its layout.
#include "matmul.h"

enum { THREE_INST, MCG, MUL1 };
enum { BLOCK = 128, EIGHTS = BLOCK / 8 };
enum { PAIRS = CHUNK / 2, TILE_ROWS = 8 / WIDE, PREFETCH_BYTES = 2048 };  // TILE_ROWS rows' sums are in registers at once
enum { STRANDS = PANEL / 2, STRAND_VECTORS = STRANDS / LANES, STRAND_WEIGHTS = 32, LONGEST_STRAND = 16 };

typedef struct {
    const shorts *words;  // [panels, chunks, halfwords, STRANDS]
    long halfwords;       // of a strand
    long codebook;
} Trellis;

// One of the two halves of a hash as fp16, in units of 2^-10. Only two bits of its exponent vary.
INLINE shorts as_integer(shorts half) {
    static const int8_t FACTORS[16] = {-16, 0, 0, 0, -32, 0, 0, 0, -64, 0, 0, 0, -128};  // high bytes, by exponent
    bytes factors;
    UNROLLED(i, LANES / 4) memcpy((char *)&factors + 16 * i, FACTORS, 16);
    half = (half & 0x8FFF) ^ 0x3B60;
    raw factor = V(shuffle_epi8)((raw)factors, (raw)((half & 0x0C00) | 0x80));
    shorts negated = (shorts)V(mulhrs_epi16)((raw)((half & 0x3FF) | 0x400), factor), is_positive = (half >> 15) - 1;
    return (negated ^ is_positive) - is_positive;
}

// A weight is this integer * `unit` + `offset`, as below.
INLINE shorts decode(shorts states, int codebook) {
    const uint32_t multiplier = codebook == MUL1 ? 0x83DCD12D : codebook == MCG ? 0xCBAC1FED : 89226354, addend = 64248484;
    shorts low = states * (uint16_t)multiplier;
    shorts high = (shorts)V(mulhi_epu16)((raw)states, V(set1_epi16)(multiplier & 0xFFFF)) + states * (uint16_t)(multiplier >> 16);
    if (codebook == MUL1) return (shorts)V(maddubs_epi16)((raw)low, V(set1_epi8)(1)) + (shorts)V(maddubs_epi16)((raw)high, V(set1_epi8)(1));
    if (codebook == THREE_INST) {
        high += (uint16_t)(addend >> 16) - (shorts)(low > (uint16_t)~addend);  // with the carry
        low += (uint16_t)addend;
    }
    return as_integer(low) + as_integer(high);
}

INLINE float unit_of(int codebook) { return codebook == MUL1 ? _cvtsh_ss(0x1EEE) : 0x1p-10f; }
INLINE float offset_of(int codebook) { return codebook == MUL1 ? 1024 * _cvtsh_ss(0x1EEE) + _cvtsh_ss(0xC931) : 0; }

// A chunk of a panel, as [PAIRS][WIDE]. MUL1 is decoded at once, and the longer hashes are left as states.
INLINE void decode_chunk(const shorts *words, long halfwords, int codebook, shorts *tile) {
    // A strand's first states reach back into the strand before it, in a ring of eight.
    shorts ring[1 + LONGEST_STRAND][STRAND_VECTORS];
    const ints lanes = *(const ints *)COUNTING, before = (lanes & 8) | ((lanes - 1) & 7);
    UNROLLED(v, STRAND_VECTORS) ring[0][v] = (shorts)__builtin_shuffle((ints)words[(halfwords - 1) * STRAND_VECTORS + v], before);
    UNROLLED(i, halfwords) {
        __builtin_prefetch((const char *)(words + i * STRAND_VECTORS) + PREFETCH_BYTES);
        UNROLLED(v, STRAND_VECTORS) ring[1 + i][v] = words[i * STRAND_VECTORS + v];
    }
    _Pragma("GCC unroll 32") EACH(weight, STRAND_WEIGHTS) {
        int end = (weight + 1) * halfwords / 2, last = (end - 1) / 16, shift = -end & 15;
        int input = (weight & 2) * 4 + weight / 8 * 2 + weight % 2, upper = weight / 4 % 2;
        UNROLLED(v, STRAND_VECTORS) {
            shorts states = ring[1 + last][v] >> shift;
            if (shift) states |= ring[last][v] << (16 - shift);
            tile[input * WIDE + upper * STRAND_VECTORS + v] = codebook == MUL1 ? decode(states, MUL1) : states;
        }
    }
}

// Kept apart, so that its shifts are constants for each width without a copy of all the rest.
static __attribute__((noinline)) void decode_any_chunk(const shorts *words, long halfwords, long codebook, shorts *tile) {
    UNROLLED(i, LONGEST_STRAND) if (halfwords == i + 1 && i && (i < 8 || i % 2)) {
        if (codebook == MUL1) decode_chunk(words, i + 1, MUL1, tile);
        else decode_chunk(words, i + 1, MCG, tile);
    }
    if (codebook == MCG) EACH(i, PAIRS * WIDE) tile[i] = decode(tile[i], MCG);
    if (codebook == THREE_INST) EACH(i, PAIRS * WIDE) tile[i] = decode(tile[i], THREE_INST);
}

INLINE void accumulate(const shorts *tile, float unit, float offset, const Chunk15 *x, int rows, floats totals[][WIDE]) {
    ints sums[TILE_ROWS][WIDE] = {0};
    UNROLLED(i, PAIRS) UNROLLED(t, rows) UNROLLED(v, WIDE) sums[t][v] = add_products(sums[t][v], tile[i * WIDE + v], x[t].pairs[i]);
    UNROLLED(t, rows) UNROLLED(v, WIDE) {
        floats sum = V(fmadd_ps)(V(cvtepi32_ps)((raw)sums[t][v]), V(set1_ps)(unit), V(set1_ps)(offset * x[t].sums[2]));
        totals[t][v] = V(fmadd_ps)(sum, V(set1_ps)(x[t].scale), totals[t][v]);
    }
}

void multiply_trellis(const void *matrix, long first, long count, const Band *band, floats totals[][WIDE]) {
    const Trellis m = *(const Trellis *)matrix;
    const long chunks = band->inputs / CHUNK, rows = band->rows, chunk_vectors = m.halfwords * STRAND_VECTORS;
    const float unit = unit_of(m.codebook), offset = offset_of(m.codebook);
    shorts tile[PAIRS * WIDE] __attribute__((aligned(64)));
    EACH(chunk, chunks) {
        decode_any_chunk(m.words + (first / PANEL * chunks + chunk) * chunk_vectors, m.halfwords, m.codebook, tile);
        const Chunk15 *x = band->in_15_bits + chunk * rows;
        long t = 0;
        for (; t + TILE_ROWS <= rows; t += TILE_ROWS) accumulate(tile, unit, offset, x + t, TILE_ROWS, totals + t);
        for (; t < rows; t++) accumulate(tile, unit, offset, x + t, 1, totals + t);
    }
}

// The orthonormal Hadamard transform of a block. Its vectors are AVX2's on any processor.
INLINE void hadamard(__m256 x[EIGHTS]) {
    const __m256 signs[3] = {{1, -1, 1, -1, 1, -1, 1, -1}, {1, 1, -1, -1, 1, 1, -1, -1}, {1, 1, 1, 1, -1, -1, -1, -1}};
    UNROLLED(i, EIGHTS) {
        x[i] = _mm256_fmadd_ps(x[i], signs[0], _mm256_permute_ps(x[i], 0xB1));
        x[i] = _mm256_fmadd_ps(x[i], signs[1], _mm256_permute_ps(x[i], 0x4E));
        x[i] = _mm256_fmadd_ps(x[i], signs[2], _mm256_permute2f128_ps(x[i], x[i], 1));
    }
    UNROLLED(round, 4) UNROLLED(i, EIGHTS) if (!(i >> round & 1)) {
        __m256 first = x[i], second = x[i + (1 << round)];
        x[i] = first + second, x[i + (1 << round)] = first - second;
    }
    UNROLLED(i, EIGHTS) x[i] *= 1 / sqrtf(BLOCK);
}

INLINE __m256 eight_scales(const uint16_t *scales, long eight) { return _mm256_cvtph_ps(_mm_loadu_si128((const void *)(scales + 8 * eight))); }

// Of every 32 inputs, and of every 32 outputs, the matmul has the second and the third eight in each other's place.
INLINE long in_matmul(long eight) { return (eight & ~3) | (eight & 1) << 1 | (eight & 2) >> 1; }

typedef struct {
    long threads;
    const float *x;
    float *out;
    const int32_t *experts;  // of each slot, or null
    long rows, slots;
    const uint16_t *scales;  // [experts, stored_inputs]
    long expert_count, inputs, stored_inputs;
} Inputs;

static void rotate_input_block(const void *job, long item) {
    const Inputs *in = job;
    long blocks = in->stored_inputs / BLOCK, slot = item / blocks, first = item % blocks * BLOCK;
    long expert = in->experts ? in->experts[slot] : 0;
    if (expert < 0 || expert >= in->expert_count) return;
    __m256 x[EIGHTS] = {0};
    memcpy(x, in->x + slot / (in->slots / in->rows) * in->inputs + first, MIN(BLOCK, in->inputs - first) * sizeof(float));
    UNROLLED(i, EIGHTS) x[i] *= eight_scales(in->scales + expert * in->stored_inputs + first, i);
    hadamard(x);
    UNROLLED(i, EIGHTS) _mm256_storeu_ps(in->out + item * BLOCK + 8 * in_matmul(i), x[i]);
}

int rotate_inputs(const Inputs *in) {
    long items = in->slots * in->stored_inputs / BLOCK;
    return parallel_for(rotate_input_block, in, items, in->threads, 150 * items), DONE;
}

typedef struct { int32_t stored_output, output, length; } Segment;

typedef struct {
    long threads;
    const float *sums;  // [slots, stored_outputs]
    float *out;         // [slots, outputs]
    const int32_t *experts;
    long slots;
    const uint16_t *scales;   // [experts, stored_outputs]
    const Segment *segments;  // [experts, segment_count]
    const float *bias;        // [experts, outputs], or null
    long expert_count, segment_count, stored_outputs, outputs;
} Outputs;

static void rotate_segment(const void *job, long item) {
    const Outputs *o = job;
    long slot = item / o->segment_count, expert = o->experts ? o->experts[slot] : 0;
    if (expert < 0 || expert >= o->expert_count) return;
    const Segment segment = o->segments[expert * o->segment_count + item % o->segment_count];
    long first = segment.stored_output / BLOCK * BLOCK;
    __m256 x[EIGHTS];
    UNROLLED(i, EIGHTS) x[i] = _mm256_loadu_ps(o->sums + slot * o->stored_outputs + first + 8 * in_matmul(i));
    hadamard(x);
    UNROLLED(i, EIGHTS) x[i] *= eight_scales(o->scales + expert * o->stored_outputs + first, i);
    float *out = o->out + slot * o->outputs + segment.output;
    memcpy(out, (const float *)x + segment.stored_output % BLOCK, segment.length * sizeof *out);
    if (o->bias) EACH(i, segment.length) out[i] += o->bias[expert * o->outputs + segment.output + i];
}

int rotate_outputs(const Outputs *o) {
    long items = o->slots * o->segment_count;
    return parallel_for(rotate_segment, o, items, o->threads, 150 * items), DONE;
}
