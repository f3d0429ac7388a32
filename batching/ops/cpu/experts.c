// Multiplies by experts whose records are laid out for a GPU, so that host memory holds them only once.
//
// ops/matmul/planes.py describes that layout. A vector here has four lanes for each t: of two neighbouring stretches of
// 32 inputs, and of outputs g and g + 8. That is the order of a 4-bit plane's words, and other planes are shuffled to it.
#include "vectors.h"

enum { STEP = 128, UNIT = 16, UNITS = 8, BLOCK_STEPS = 2 };  // UNITS share a row of the table
enum { PLACES = 8, SUMS = 2 };                                // for each lane: its inputs, then the sum of each half
enum { HALF_STEP_FLOATS = (PLACES + SUMS) * 16 };

// A PlaneKind. An empty codebook has `has_codebook` of 0.
typedef struct {
    int32_t tag, low, high, groups, qparam_bits, zeros, minimums, fp8_scales, has_codebook;
    float codebook[16];
} Kind;

// The start of a row of the table in ops/matmul/repack.py, for a matrix of one run.
typedef struct {
    int32_t first_output, outputs, steps;
    float global_scale;
    int32_t tag, group_shift, inputs, start, unit_length;
} Row;

// A slot is a token paired with one expert. One whose expert is -1 gets zeros.
typedef struct {
    long threads;
    const char *records;
    long record_bytes, expert_count, inputs, outputs;
    const int32_t *table;  // null for a dense matrix
    long table_rows, table_width;
    const Kind *kinds;
    long first_byte, type;  // of a dense matrix
    const float *bias;      // [experts, outputs], or null
    const float *x;
    float *out;
    const int32_t *experts;
    long rows, slots;
} Matmul;

typedef struct { const Matmul *matmul; const long *slots; const float *arranged; long units, arranged_floats; } Plan;

#define COUNTED (*(const ints *)COUNTING)
#define WORDS(address) (*(const ints *)(address))
#if LANES == 16
#define REPEATED(quad) _mm512_broadcast_f32x4(quad)
#define PERMUTED(words, indices) ((ints)_mm512_permutexvar_epi32((raw)(indices), (raw)(words)))
#else
#define REPEATED(quad) _mm256_set_m128(quad, quad)
#define PERMUTED(words, indices) ((ints)_mm256_permutevar8x32_epi32((raw)(words), (raw)(indices)))
#endif

// Only the lowest four bits of an index count.
INLINE floats look_up(const float *codebook, ints indices) {
    floats lower = (floats)PERMUTED(WORDS(codebook), indices);
#if LANES == 16
    return lower;
#else
    return _mm256_blendv_ps(lower, (floats)PERMUTED(WORDS(codebook + 8), indices), (floats)(indices << 28));
#endif
}

// Two words of fp16 qparams, one for each of the two stretches.
INLINE floats from_halves(uint32_t first, uint32_t second) {
    __m128 quad = _mm_cvtph_ps(_mm_cvtsi64_si128(first | (uint64_t)second << 32));
    return REPEATED(quad);
}

// The words of a plane that a vector needs, with each lane's first field lowest. `lane` is 4g + its first t.
INLINE ints plane_words(const uint32_t *plane, int bits, long half_step, long lane, int half) {
    if (bits == 1) return PERMUTED(WORDS(plane + 2 * lane), COUNTED / 4 * 2 + (int)half_step) >> (COUNTED % 4 * 4);
    if (bits == 2) return (ints)V(permutevar_ps)(AT(plane + 4 * lane), (raw)(COUNTED / 2 % 2 + 2 * (int)half_step)) >> (COUNTED % 2 * 8);
    if (bits == 4) return WORDS(plane + 128 * half_step + 4 * lane);
    floats first = AT(plane + 256 * half_step + 4 * lane), second = AT(plane + 256 * half_step + 128 + 4 * lane);
    return (ints)(half ? V(shuffle_ps)(first, second, 0xDD) : V(shuffle_ps)(first, second, 0x88));
}

INLINE ints field(ints words, int bits, int place) {
    return (words >> (place % 2 * 16 + place / 2 * bits % 16)) & ((1 << bits) - 1);
}

// The scales of the lanes' groups, or with `second` their zero points or minimums. `group` is the first, within its step.
INLINE floats qparams(const Kind *k, const Row *row, const uint32_t *stored, long step, long g, int group, int second) {
    int each = 1 + (k->zeros | k->minimums), apart = k->groups / 4;
    if (k->qparam_bits == 16) {
        long first = step * k->groups + group;
        stored += g * each + second;
        return from_halves(stored[(first >> row->group_shift) * 8 * each], stored[((first + apart) >> row->group_shift) * 8 * each]);
    }
    long words = k->groups * each * k->qparam_bits / 16;
    __m128 quad = _mm_loadu_ps((const float *)stored + (step * 8 + g) * words);
    ints first_bits = ((group + COUNTED / 2 % 2 * apart) * each + second) * k->qparam_bits;
    ints integers = (ints)V(permutevar_ps)(REPEATED(quad), (raw)(first_bits >> 4)) >> ((first_bits & 15) + COUNTED % 2 * 16);
    if (k->fp8_scales) return (floats)((integers & 127) << 20) * 0x1p112f;  // as the lowest exponents of fp16, like a GPU
    integers = k->qparam_bits == 8 ? (integers & 255) - 128 : integers & 15;
    uint32_t block = stored[row->steps * 8 * words + (step / BLOCK_STEPS * 8 + g) * each + second];
    return V(cvtepi32_ps)((raw)integers) * from_halves(block, block);
}

INLINE void multiply_unit(const Kind *k, const Row *row, const uint32_t *unit, const float *x, float *out, int low, int high, int coded) {
    int groups = k->groups;
    const uint32_t *stored = unit + row->steps * 64 * (low + high);
    float zero = coded || k->minimums ? 0 : -(1 << (low + high - 1));
    floats totals[8] = {0};
    EACH(step, row->steps) EACH(half_step, 2) {
        const uint32_t *planes = unit + step * 64 * (low + high);
        EACH(g, 8) {
            UNROLLED(line, (low + high + 3) / 4) __builtin_prefetch(planes + 1024 + (half_step * 8 + g) * 4 * (low + high) + 16 * line);
            floats sums[2][16 / LANES] = {0};
            UNROLLED(v, 16 / LANES) UNROLLED(half, 2) {
                const float *inputs = x + (2 * step + half_step) * HALF_STEP_FLOATS + v * LANES;
                long lane = 4 * g + v * LANES / 4;
                ints lows = plane_words(planes, low, half_step, lane, half);
                ints highs = high ? plane_words(planes + 64 * low, high, half_step, lane, half) : lows;
                UNROLLED(i, PLACES / 2) {
                    int place = half * PLACES / 2 + i;
                    ints fields = field(lows, low, place);
                    if (high) fields |= field(highs, high, place) << low;
                    floats weights = coded ? look_up(k->codebook, lows >> 4 * place) : (floats)V(cvtepi32_ps)((raw)fields);
                    sums[half][v] += weights * AT(inputs + 16 * place);
                }
            }
            EACH(part, groups / 4) {
                floats products = {0}, inputs = {0};
                UNROLLED(v, 16 / LANES) UNROLLED(half, 2) if (groups == 4 || half == part) {
                    products += sums[half][v];
                    inputs += AT(x + (2 * step + half_step) * HALF_STEP_FLOATS + 16 * (PLACES + half) + v * LANES);
                }
                int group = half_step * groups / 2 + part;
                if (k->zeros) products += inputs * qparams(k, row, stored, step, g, group, 1);
                else products += inputs * zero;
                totals[g] += products * qparams(k, row, stored, step, g, group, 0);
                if (k->minimums) totals[g] += inputs * qparams(k, row, stored, step, g, group, 1);
            }
        }
    }
    EACH(output, UNIT) {
        float sum = 0;
        for (int lane = output / 8; lane < LANES; lane += 2) sum += totals[output % 8][lane];
        out[output] = sum * row->global_scale;
    }
}

// Each width gets a loop of its own, in which the shifts are constants.
#define FOR_WIDTH(LOW, HIGH, CODED) \
    if (k->low == LOW && k->high == HIGH && k->has_codebook == CODED) multiply_unit(k, row, unit, x, out, LOW, HIGH, CODED)

static void multiply_planes(const Kind *kind, const Row *row, const uint32_t *unit, const float *x, float *out) {
    const Kind copy = *kind, *k = &copy;
    FOR_WIDTH(2, 0, 0);
    FOR_WIDTH(2, 1, 0);
    FOR_WIDTH(4, 0, 0);
    FOR_WIDTH(4, 0, 1);
    FOR_WIDTH(4, 1, 0);
    FOR_WIDTH(4, 2, 0);
    FOR_WIDTH(8, 0, 0);
}

static void multiply_dense(const Matmul *m, const char *record, long first, const float *x, float *out) {
    EACH(output, UNIT) {
        floats sums[16 / LANES] = {0};
        for (long input = 0; input < m->inputs; input += 16) UNROLLED(v, 16 / LANES)
            sums[v] += load_floats(record + m->first_byte, m->type, (first + output) * m->inputs + input + v * LANES) * AT(x + input + v * LANES);
        out[output] = 0;
        UNROLLED(v, 16 / LANES) out[output] += sum_of(sums[v]);
    }
}

static void multiply_item(const void *job, long item) {
    const Plan *plan = job;
    const Matmul *m = plan->matmul;
    long index = item / plan->units, unit = item % plan->units, slot = plan->slots[index], expert = m->experts[slot];
    const char *record = m->records + expert * m->record_bytes;
    float *out = m->out + slot * m->outputs;
    long first = unit * UNIT;
    if (m->table) {
        const Row *row = (const Row *)(m->table + (expert * m->table_rows + unit / UNITS) * m->table_width);
        unit %= UNITS;
        if (unit * UNIT >= row->outputs) return;
        const Kind *kind = m->kinds;
        while (kind->tag != row->tag) kind++;
        first = row->first_output + unit * UNIT;
        const uint32_t *words = (const uint32_t *)record + 8 * (row->start + unit * row->unit_length);
        multiply_planes(kind, row, words, plan->arranged + index * plan->arranged_floats, out + first);
    } else {
        multiply_dense(m, record, first, m->x + slot / (m->slots / m->rows) * m->inputs, out + first);
    }
    if (m->bias) EACH(i, UNIT) out[first + i] += m->bias[expert * m->outputs + first + i];
}

// Puts a row of inputs in the order of the vectors' lanes, with zeros for those that the last step lacks.
static void arrange(const float *x, long inputs, float *to, long half_steps) {
    memset(to, 0, half_steps * HALF_STEP_FLOATS * sizeof *to);
    EACH(stretch, inputs / 32) UNROLLED(place, PLACES) UNROLLED(t, 4) UNROLLED(upper, 2) {
        float *lane = to + stretch / 2 * HALF_STEP_FLOATS + 4 * t + stretch % 2 * 2 + upper;
        lane[16 * place] = x[32 * stretch + place / 2 * 8 + 2 * t + place % 2];
        lane[16 * (PLACES + place / 4)] += lane[16 * place];
    }
}

int multiply_records(const Matmul *m) {
    long slots[m->slots], count = 0, half_steps = (m->inputs + STEP - 1) / STEP * 2;
    EACH(slot, m->slots) {
        if (m->experts[slot] >= m->expert_count) return BAD_INDEX;
        if (m->experts[slot] >= 0) slots[count++] = slot;
        else memset(m->out + slot * m->outputs, 0, m->outputs * sizeof *m->out);
    }
    long arranged_floats = m->table ? half_steps * HALF_STEP_FLOATS : 0;
    float *arranged = aligned_alloc(64, count * arranged_floats * sizeof(float) + 64);
    if (!arranged) {  // a CUDA graph takes no status from the host, but fails a request whose logits are not finite
        EACH(i, m->slots * m->outputs) m->out[i] = NAN;
        return DONE;
    }
    if (m->table) EACH(i, count) arrange(m->x + slots[i] / (m->slots / m->rows) * m->inputs, m->inputs, arranged + i * arranged_floats, half_steps);
    Plan plan = {m, slots, arranged, m->table ? m->table_rows * UNITS : m->outputs / UNIT, arranged_floats};
    parallel_for(multiply_item, &plan, count * plan.units, m->threads, count * m->inputs * m->outputs / 4);
    free(arranged);
    return DONE;
}
