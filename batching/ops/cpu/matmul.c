// The matmul's driver. It groups rows by expert, quantizes them, and shares panels of outputs among the threads.
//
// A row's result never depends on the other rows, so batching and chunking change no bit of it.
#include "matmul.h"

enum { AS_FLOATS = 1, IN_8_BITS = 2, IN_15_BITS = 4 };
#define LARGEST_15_BITS 16383  // with weights of at most 4096, a chunk's sum fits 32 bits

// One projection of one expert. An ordinary matmul has a single expert.
typedef struct {
    Kernel *kernel;
    const void *matrix;
    long format, first, outputs;  // the activations' format; `first` is its first output within the matrix
} Projection;

typedef struct {
    long inputs, outputs, expert_count, projection_count;
    long terms;                     // of 8 bits in each activation; a second holds what rounding the first has lost
    const Projection *projections;  // [experts, projections]
    const int32_t *orders;          // [experts, inputs], or null
    const float *bias;              // [experts, outputs], or null
} Weights;

// A slot is a row of the result. Without `experts` it is a token, and with them a token paired with one expert.
typedef struct {
    long threads;
    const Weights *weights;
    const float *x;
    float *out;
    const int32_t *experts;
    long rows, slots;
} Matmul;

typedef struct { long expert, first, count; } Group;  // adjacent sorted slots, which make one band

typedef struct {
    const Matmul *matmul;
    long panels, formats;
    Group *groups;
    // By place, which is a slot's position once they are sorted by expert:
    long *slots, *group_of;
    const float **rows;
    Chunk8 *in_8_bits;
    Chunk15 *in_15_bits;
} Plan;

// Quantizing uses AVX2's vectors on any processor, as eight inputs are a quarter of a chunk.
INLINE __m128 sums_of_halves(const __m256i integers[4]) {
    __m256i sums = _mm256_hadd_epi32(_mm256_add_epi32(integers[0], integers[1]), _mm256_add_epi32(integers[2], integers[3]));
    __m128i quarters = _mm_add_epi32(_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1));
    return _mm_cvtepi32_ps(_mm_hadd_epi32(quarters, quarters));
}

// Leaves in `x` what was lost.
INLINE void quantize_to_8_bits(__m256 x[4], Chunk8 *to) {
    __m256 largest = largest_magnitude(x), inverse_scale = 127 / largest, scale = largest * (1.0f / 127);
    __m256i integers[4];
    UNROLLED(i, 4) integers[i] = _mm256_cvtps_epi32(x[i] * inverse_scale);
    UNROLLED(i, 4) x[i] -= _mm256_cvtepi32_ps(integers[i]) * scale;
    _mm256_storeu_si256((void *)to->quads, as_bytes(integers));
    __m128 halves = sums_of_halves(integers);
    to->scale = scale[0];
    to->sums[0] = halves[0] * scale[0];
    to->sums[1] = halves[1] * scale[0];
    to->sums[2] = (halves[0] + halves[1]) * scale[0];
}

INLINE void quantize_to_15_bits(const __m256 x[4], Chunk15 *to) {
    __m256 largest = largest_magnitude(x), inverse_scale = LARGEST_15_BITS / largest;
    __m256i integers[4];
    UNROLLED(i, 4) integers[i] = _mm256_cvtps_epi32(x[i] * inverse_scale);
    UNROLLED(half, 2) {
        __m256i pairs = _mm256_blend_epi16(integers[2 * half], _mm256_slli_epi32(integers[2 * half + 1], 16), 0xAA);
        _mm256_storeu_si256((void *)(to->pairs + 8 * half), pairs);
    }
    __m128 halves = sums_of_halves(integers);
    to->scale = largest[0] * (1.0f / LARGEST_15_BITS);
    to->sums[0] = halves[0];
    to->sums[1] = halves[1];
    to->sums[2] = halves[0] + halves[1];
}

static void quantize_row(const void *job, long place) {
    const Plan plan = *(const Plan *)job;
    const Weights w = *plan.matmul->weights;
    const Group group = plan.groups[plan.group_of[place]];
    const float *row = plan.rows[place];
    long chunks = w.inputs / CHUNK;
    EACH(chunk, chunks) {
        __m256 x[4];
        UNROLLED(i, 4) {
            long input = chunk * CHUNK + 8 * i;
            if (!w.orders) x[i] = _mm256_loadu_ps(row + input);
            else x[i] = _mm256_i32gather_ps(row, _mm256_loadu_si256((void *)(w.orders + group.expert * w.inputs + input)), 4);
        }
        long at = group.first * chunks + chunk * group.count + place - group.first;
        if (plan.formats & IN_15_BITS) quantize_to_15_bits(x, plan.in_15_bits + at);
        if (plan.formats & IN_8_BITS) EACH(term, w.terms) quantize_to_8_bits(x, plan.in_8_bits + at * w.terms + term);
    }
}

INLINE long panels_of(const Projection *projection) { return (projection->outputs + PANEL - 1) / PANEL; }

static void multiply_panel(const void *job, long item) {
    const Plan *plan = job;
    const Weights *w = plan->matmul->weights;
    const Group group = plan->groups[item / plan->panels];
    const Projection *projection = w->projections + group.expert * w->projection_count;
    long panel = item % plan->panels, column = 0;
    for (; panel >= panels_of(projection); projection++) {
        panel -= panels_of(projection);
        column += projection->outputs;
    }
    column += panel * PANEL;

    long count = MIN(PANEL, projection->outputs - panel * PANEL), terms = projection->format == IN_8_BITS ? w->terms : 1;
    long earlier = group.first * (w->inputs / CHUNK);
    Band band = {group.count * terms, w->inputs, plan->rows + group.first, plan->in_8_bits + earlier * terms, plan->in_15_bits + earlier};
    floats totals[BAND][WIDE] __attribute__((aligned(64)));
    EACH(row, band.rows) UNROLLED(v, WIDE) totals[row][v] = V(setzero_ps)();
    projection->kernel(projection->matrix, projection->first + panel * PANEL, count, &band, totals);

    EACH(row, group.count) {
        floats *total = totals[row * terms];
        if (terms == 2) UNROLLED(v, WIDE) total[v] += totals[2 * row + 1][v];
        float *out = plan->matmul->out + plan->slots[group.first + row] * w->outputs + column;
        if (count == PANEL) UNROLLED(v, WIDE) AT(out + v * LANES) = total[v];  // a memcpy is slow to start
        else memcpy(out, total, count * sizeof *out);
        if (w->bias) EACH(i, count) out[i] += w->bias[group.expert * w->outputs + column + i];
    }
}

// A counting sort of the slots. Each expert's are then cut into equal groups that fit a band. Returns their count.
static long group_slots(Plan *plan) {
    const Matmul *m = plan->matmul;
    long experts = m->weights->expert_count, tallest = BAND / m->weights->terms, groups = 0;
    long next[experts];
    memset(next, 0, sizeof next);
    EACH(slot, m->slots) next[m->experts ? m->experts[slot] : 0]++;
    for (long expert = 0, first = 0; expert < experts; expert++) {
        long count = next[expert], bands = (count + tallest - 1) / tallest;
        EACH(band, bands) {
            long begin = first + count * band / bands, end = first + count * (band + 1) / bands;
            for (long place = begin; place < end; place++) plan->group_of[place] = groups;
            plan->groups[groups++] = (Group){expert, begin, end - begin};
        }
        if (count) EACH(i, m->weights->projection_count) plan->formats |= m->weights->projections[expert * m->weights->projection_count + i].format;
        next[expert] = first;
        first += count;
    }
    EACH(slot, m->slots) {
        long place = next[m->experts ? m->experts[slot] : 0]++;
        plan->slots[place] = slot;
        plan->rows[place] = m->x + slot / (m->slots / m->rows) * m->weights->inputs;
    }
    return groups;
}

int multiply(const Matmul *m) {
    const Weights *w = m->weights;
    if (m->experts) EACH(i, m->slots) if (m->experts[i] < 0 || m->experts[i] >= w->expert_count) return BAD_INDEX;
    long chunks = m->slots * (w->inputs / CHUNK);
    Plan plan = {
        m,
        .groups = malloc(m->slots * sizeof(Group) + 1),
        .slots = malloc(m->slots * sizeof(long) + 1),
        .group_of = malloc(m->slots * sizeof(long) + 1),
        .rows = malloc(m->slots * sizeof(float *) + 1),
    };
    int failed = !(plan.groups && plan.slots && plan.group_of && plan.rows);
    long groups = failed ? 0 : group_slots(&plan);
    if (plan.formats & IN_8_BITS) failed |= !(plan.in_8_bits = malloc(chunks * w->terms * sizeof(Chunk8)));
    if (plan.formats & IN_15_BITS) failed |= !(plan.in_15_bits = malloc(chunks * sizeof(Chunk15)));
    if (!failed) {
        EACH(i, w->projection_count) plan.panels += panels_of(w->projections + i);
        if (plan.formats != AS_FLOATS) parallel_for(quantize_row, &plan, m->slots, m->threads, 40 * chunks);
        parallel_for(multiply_panel, &plan, groups * plan.panels, m->threads, m->slots * w->inputs * plan.panels);
    }
    free(plan.groups), free(plan.slots), free(plan.group_of), free(plan.rows), free(plan.in_8_bits), free(plan.in_15_bits);
    return failed ? NO_MEMORY : DONE;
}

typedef struct {
    long threads;
    Reader *reader;
    const void *matrix;
    long inputs, output_count;
    const int32_t *outputs;
    float *out;
    long count;
} Lookup;

static void read_output(const void *job, long item) {
    const Lookup *l = job;
    l->reader(l->matrix, l->outputs[item], l->inputs, l->out + item * l->inputs);
}

int look_up(const Lookup *l) {
    EACH(i, l->count) if (l->outputs[i] < 0 || l->outputs[i] >= l->output_count) return BAD_INDEX;
    parallel_for(read_output, l, l->count, l->threads, 4 * l->count * l->inputs);
    return DONE;
}
