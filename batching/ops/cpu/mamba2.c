// Mamba2's selective scan, token by token, and the norm after it. ops/reference/mamba2.py has the references.
#include "recurrent.h"

typedef struct {
    long threads;
    const float *xbc, *dt, *rates, *biases, *skips;
    float *states, *out;
    const Span *spans;
    Journal journal;
    long span_count, tokens, dt_stride, groups, state_dim, heads, head_dim;
} Scan;

// What one token does to one head.
typedef struct { const float *x, *b, *c; float step, decay, skip; } Factors;

INLINE Factors factors_of(const Scan *s, long token, long head) {
    long inner = s->heads * s->head_dim, shared = s->groups * s->state_dim;
    const float *row = s->xbc + token * (inner + 2 * shared), *b = row + inner + head / (s->heads / s->groups) * s->state_dim;
    float step = softplus(s->dt[token * s->dt_stride + head] + s->biases[head]);
    return (Factors){row + head * s->head_dim, b, b + shared, step, expf(step * s->rates[head]), s->skips[head]};
}

// One token's step on `vectors` of the columns, from `column` on. `from` may be `to`. It rounds as accept_drafts does.
INLINE void advance(const Factors f, long state_dim, long head_dim, long column, int vectors, const float *from, float *to, float *out) {
    floats update[WIDE], total[WIDE];
    UNROLLED(v, vectors) update[v] = AT(f.x + column + v * LANES) * f.step, total[v] = AT(f.x + column + v * LANES) * f.skip;
    EACH(row, state_dim) {
        floats key = V(set1_ps)(f.b[row]), query = V(set1_ps)(f.c[row]);
        UNROLLED(v, vectors) {
            long at = row * head_dim + column + v * LANES;
            floats state = V(fmadd_ps)(update[v], key, AT(from + at) * f.decay);
            AT(to + at) = state;
            total[v] = V(fmadd_ps)(state, query, total[v]);
        }
    }
    UNROLLED(v, vectors) AT(out + column + v * LANES) = total[v];
}

static void note_draft(const Scan *s, long token, long head, const Factors f) {
    long group = s->heads / s->groups;
    if (head % group == 0) memcpy(s->journal.keys + (token * s->groups + head / group) * s->state_dim, f.b, s->state_dim * sizeof *f.b);
    s->journal.decays[token * s->heads + head] = f.decay;
    EACH(i, s->head_dim) s->journal.updates[(token * s->heads + head) * s->head_dim + i] = f.x[i] * f.step;
}

static void scan_head(const void *job, long item) {
    const Scan s = *(const Scan *)job;
    const Span span = s.spans[item % s.span_count];
    if (!span.count) return;
    long head = item / s.span_count, size = s.state_dim * s.head_dim;
    float *matrix = s.states + (span.slot * s.heads + head) * size;
    if (!span.position) memset(matrix, 0, size * sizeof *matrix);
    else for (long i = 0; i < size; i += 16) __builtin_prefetch(matrix + i, 0, 2);  // in order, unlike the passes

    float drafted[span.draft_count ? size : 1] __attribute__((aligned(64)));
    EACH(t, span.count + span.draft_count) {
        long token = span.first + t, column = 0;
        const Factors f = factors_of(&s, token, head);
        float *from = t > span.count ? drafted : matrix, *to = t >= span.count ? drafted : matrix;
        float *out = s.out + (token * s.heads + head) * s.head_dim;
        for (; column + COLUMNS <= s.head_dim; column += COLUMNS) advance(f, s.state_dim, s.head_dim, column, WIDE, from, to, out);
        for (; column < s.head_dim; column += LANES) advance(f, s.state_dim, s.head_dim, column, 1, from, to, out);
        if (t >= span.count && s.journal.keys) note_draft(&s, token, head, f);
    }
}

int selective_scan(const Scan *s) {
    long cycles = s->tokens * s->heads * s->state_dim * s->head_dim / 4;
    return parallel_for(scan_head, s, s->span_count * s->heads, s->threads, cycles), 0;
}

typedef struct { long threads; const float *x, *gate, *weight; float *out; long tokens, groups, width, gate_stride; double eps; } GroupNorm;

// `width` is that of a group.
static void norm_group(const void *job, long item) {
    const GroupNorm n = *(const GroupNorm *)job;
    long column = item % n.groups * n.width;
    const float *x = n.x + item * n.width, *gate = n.gate + item / n.groups * n.gate_stride + column;
    float *out = n.out + item * n.width;
    floats squares = {0};
    for (long i = 0; i < n.width; i += LANES) {
        floats gated = AT(x + i) * AT(gate + i) / (1 + exponential(-AT(gate + i)));
        AT(out + i) = gated;
        squares += gated * gated;
    }
    float scale = 1 / sqrtf(sum_of(squares) / n.width + (float)n.eps);
    for (long i = 0; i < n.width; i += LANES) AT(out + i) *= scale * AT(n.weight + column + i);
}

int gated_group_norm(const GroupNorm *n) { return parallel_for(norm_group, n, n->tokens * n->groups, n->threads, 2 * n->tokens * n->groups * n->width), 0; }
