// Norms, gates, RoPE and attention in float32. The references in ops/reference say what they do. Widths are multiples of 16.
#include "vectors.h"

enum { PAGE = 16, TOGETHER = 8, PEAK_CODE = 127 };  // PAGE is PAGE_TOKENS

// Without a weight, a copy.
INLINE void normalize(const float *x, const float *weight, float eps, long width, float *out) {
    if (!weight) return (void)memcpy(out, x, width * sizeof *x);
    floats squares = {0};
    for (long i = 0; i < width; i += LANES) squares += AT(x + i) * AT(x + i);
    float scale = 1 / sqrtf(sum_of(squares) / width + eps);
    for (long i = 0; i < width; i += LANES) AT(out + i) = AT(x + i) * scale * AT(weight + i);
}

typedef struct { long threads; float *x, *residual, *weight, *out; long tokens, width; double eps; } Norm;

static void norm_token(const void *job, long token) {
    const Norm *n = job;
    float *x = n->x + token * n->width, *total = n->residual ? n->residual + token * n->width : x;
    if (n->residual) for (long i = 0; i < n->width; i += LANES) AT(total + i) += AT(x + i);
    normalize(total, n->weight, n->eps, n->width, n->out + token * n->width);
}

int add_norm(const Norm *n) { return parallel_for(norm_token, n, n->tokens, n->threads, n->tokens * n->width / 2), 0; }

enum { SILU, GELU, SIGMOID, CLAMPED };
typedef struct {
    long threads;
    float *gate, *up, *out;
    int32_t *order;
    long tokens, width, head, gate_stride, head_stride, up_stride, kind;  // gates come in heads, which may lie apart
    double sharpness, limit;
} Gate;

static void gate_token(const void *job, long token) {
    const Gate g = *(const Gate *)job;
    float unordered[g.order ? g.width : 1], *out = g.out + token * g.width, *to = g.order ? unordered : out;
    const float *gates = g.gate + token * g.gate_stride;
    for (long start = 0; start < g.width; start += g.head, gates += g.head_stride) for (long i = start; i < start + g.head; i += LANES) {
        floats gate = AT(gates + i - start), up = AT(g.up + token * g.up_stride + i);
        if (g.kind == CLAMPED) gate = clamp(gate, -INFINITY, g.limit), up = clamp(up, -g.limit, g.limit) + 1;
        // GELU's 1 + tanh(z) is twice the sigmoid of 2z.
        floats z = g.kind == GELU ? gate * (1.5957691f + 0.0713548f * gate * gate) : gate * (float)g.sharpness;
        if (g.kind != SIGMOID) up *= gate;
        AT(to + i) = up / (1 + exponential(-z));
    }
    if (g.order) EACH(i, g.width) out[i] = unordered[g.order[i]];
}

int activate(const Gate *g) { return parallel_for(gate_token, g, g->tokens, g->threads, g->tokens * g->width), 0; }

// A paged KV cache. Keys, then values: floats, or with peaks int8.
typedef struct { void *parts[2]; float *peaks[2]; int32_t *rows, *positions, *table; long table_stride, kv_heads, dim; } Pages;

INLINE long slot_at(const Pages *p, long token, long kv_head, long position) {
    long page = p->table[p->rows[token] * p->table_stride + position / PAGE];
    return (page * p->kv_heads + kv_head) * PAGE + position % PAGE;
}

INLINE void store(const Pages *p, int part, long slot, const float *x) {
    if (!p->peaks[part]) return (void)memcpy((float *)p->parts[part] + slot * p->dim, x, p->dim * sizeof *x);
    float peak = 0;
    EACH(i, p->dim) if (fabsf(x[i]) > peak || isnan(x[i])) peak = fabsf(x[i]);
    p->peaks[part][slot] = peak;
    EACH(i, p->dim) ((int8_t *)p->parts[part])[slot * p->dim + i] = lrintf(x[i] * (PEAK_CODE / MAX(peak, 1e-30f)));
}

// LANES slots as floats, in place or in `scratch`.
INLINE const float *load(const Pages *p, int part, long slot, float *scratch) {
    const char *at = p->parts[part];
    long dim = p->dim;
    if (!p->peaks[part]) return (const float *)at + slot * dim;
    EACH(key, LANES) for (long i = 0; i < dim; i += LANES) {
        const void *from = at + (slot + key) * dim + i;
        floats codes = V(cvtepi32_ps)(V(cvtepi8_epi32)(LANES == 16 ? _mm_loadu_si128(from) : _mm_loadl_epi64(from)));
        AT(scratch + key * dim + i) = codes * (p->peaks[part][slot + key] * (1.0f / PEAK_CODE));
    }
    return scratch;
}

typedef struct { float *data; long token_stride, head_stride; float *norm; } Heads;
typedef struct { long threads; Pages pages; Heads heads[3]; float *rotation, *out; long tokens, count, pairs; double eps; } Rope;

static void rope_token(const void *job, long token) {
    const Rope *r = job;
    const Pages *p = &r->pages;
    const float *cosines = r->rotation + 2 * token * r->pairs, *sines = cosines + r->pairs;
    EACH(kind, 3) {  // queries, keys, values
        const Heads *from = r->heads + kind;
        if (from->data) EACH(head, kind ? p->kv_heads : r->count) {
            float stored[p->dim], *to = kind ? stored : r->out + (token * r->count + head) * p->dim;
            normalize(from->data + token * from->token_stride + head * from->head_stride, from->norm, r->eps, p->dim, to);
            if (kind < 2) EACH(i, r->pairs) {
                float first = to[i], second = to[r->pairs + i];
                to[i] = first * cosines[i] - second * sines[i];
                to[r->pairs + i] = second * cosines[i] + first * sines[i];
            }
            if (kind) store(p, kind - 1, slot_at(p, token, head, p->positions[token]), to);
        }
    }
}

int rope_store(const Rope *r) { return parallel_for(rope_token, r, r->tokens, r->threads, r->tokens * r->count * r->pages.dim), 0; }

typedef struct { long threads; Pages pages; float *queries, *sinks, *out; int32_t *horizons; long tokens, heads, window; double scale; } Attention;
// So far, the sums of e^(score - top). Of the latest LANES slots, their weights and what the earlier ones keep.
typedef struct { floats totals, weights, kept; float top; } Softmax;

// These two take one query over the slots `from` to `to` of LANES. The others may hold NaN.
INLINE void update_softmax(const float *query, const float *keys, long dim, int from, int to, float scale, Softmax *s) {
    floats dots[LANES] = {0};
    for (long i = 0; i < dim; i += LANES) UNROLLED(key, LANES) dots[key] += AT(query + i) * AT(keys + key * dim + i);
    UNROLLED(i, LANES - 1) dots[i] = fold(dots[2 * i % LANES], dots[(2 * i + 1) % LANES]);
    floats scores = dots[LANES - 2] * scale, kept = V(set1_ps)(1);
    ints seen = (*(const ints *)COUNTING >= from) & (*(const ints *)COUNTING < to);
    if (ANY(seen & (scores > s->top))) {
        float before = s->top;
        for (int key = from; key < to; key++) s->top = MAX(s->top, scores[key]);
        kept = exponential(V(set1_ps)(before - s->top));
    }
    s->weights = (floats)((ints)exponential(scores - s->top) & seen);
    s->totals = s->totals * kept + s->weights, s->kept = kept;
}

INLINE void add_values(const float *values, long dim, int from, int to, const Softmax s, float *out) {
    for (long i = 0; i < dim; i += LANES) {
        floats sums[2] = {AT(out + i) * s.kept};
        UNROLLED(key, LANES) if (from <= key && key < to) sums[key % 2] += s.weights[key] * AT(values + key * dim + i);
        AT(out + i) = sums[0] + sums[1];
    }
}

// Up to TOGETHER adjacent tokens of a sequence share one reading of a KV head. The first of them does the work.
static void attend_tokens(const void *job, long item) {
    const Attention a = *(const Attention *)job;
    const Pages *p = &a.pages;
    long first = item % a.tokens, kv_head = item / a.tokens, group = a.heads / p->kv_heads, dim = p->dim;
    if (first % TOGETHER && p->rows[first] == p->rows[first - 1]) return;
    long count = 0, oldest = INT32_MAX, newest = 0, bytes = p->peaks[0] ? dim : 4 * dim, lines = (LANES * bytes / 64 - 1) / group + 1;
    Softmax states[TOGETHER][group];
    float scratch[2][LANES * dim];
#define HEAD(tensor, t, h) (tensor + ((first + t) * a.heads + kv_head * group + h) * dim)
    do {
        oldest = MIN(oldest, MAX(0, p->positions[first + count] + 1 - a.window)), newest = MAX(newest, a.horizons[first + count]);
        EACH(h, group) states[count][h] = a.sinks ? (Softmax){{1}, .top = a.sinks[kv_head * group + h]} : (Softmax){.top = -1e30f};
        memset(HEAD(a.out, count, 0), 0, group * dim * sizeof(float));
    } while ((first + ++count) % TOGETHER && first + count < a.tokens && p->rows[first + count] == p->rows[first]);
    for (long start = oldest / LANES * LANES; start <= newest; start += LANES) {
        long slot = slot_at(p, first, kv_head, start), next = slot_at(p, first, kv_head, MIN(start + LANES, newest));
        const float *keys = load(p, 0, slot, scratch[0]), *values = load(p, 1, slot, scratch[1]);
        // All queries get their softmax weights before any reads the values, so that none waits for its exponential.
        UNROLLED(part, 2) EACH(t, count) {
            long from = MAX(0, p->positions[first + t] + 1 - a.window - start), to = MIN(LANES, a.horizons[first + t] + 1 - start);
            EACH(h, group) {
                // The processor cannot predict the next page. Asking for all of it at once would stall, so each head asks for a share.
                if (!t) EACH(i, lines) __builtin_prefetch((char *)p->parts[part] + next * bytes + 64 * (h * lines + i), 0, 2);
                UNROLLED(whole, 2) if (from < to && whole == (to - from == LANES)) {
                    if (part) add_values(values, dim, whole ? 0 : from, whole ? LANES : to, states[t][h], HEAD(a.out, t, h));
                    else update_softmax(HEAD(a.queries, t, h), keys, dim, whole ? 0 : from, whole ? LANES : to, a.scale, &states[t][h]);
                }
            }
        }
    }
    EACH(t, count) EACH(h, group) for (long i = 0; i < dim; i += LANES) AT(HEAD(a.out, t, h) + i) /= sum_of(states[t][h].totals);
}

int attend(const Attention *a) { return parallel_for(attend_tokens, a, a->tokens * a->pages.kv_heads, a->threads, INT32_MAX), 0; }
