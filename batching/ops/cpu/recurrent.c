// The two recurrences of a Gated DeltaNet, token by token. ops/reference/gated_delta_net.py has the references.
#include "recurrent.h"

enum { CHANNELS = 256 };  // for one task

typedef struct {
    long threads;
    const float *x, *weight, *bias;
    float *recent, *out;
    const Span *spans;
    Journal journal;
    long span_count, tokens, stride, channels, kept, silu;
} Convolution;

static void convolve_channels(const void *job, long item) {
    const Convolution c = *(const Convolution *)job;
    const Span span = c.spans[item % c.span_count];
    if (!span.count) return;
    long begin = item / c.span_count * CHANNELS, width = MIN(CHANNELS, c.channels - begin);
    float *recent = c.recent + span.slot * c.kept * c.channels + begin;
    if (!span.position) EACH(row, c.kept) memset(recent + row * c.channels, 0, width * sizeof *recent);
#define INPUT(token) ((token) < 0 ? recent + ((token) + c.kept) * c.channels : c.x + (span.first + (token)) * c.stride + begin)
    EACH(token, span.count + span.draft_count) for (long i = 0; i < width; i += LANES) {
        floats total = {0};
        if (c.bias) total = AT(c.bias + begin + i);
        EACH(tap, c.kept + 1) total += AT(INPUT(token + tap - c.kept) + i) * AT(c.weight + tap * c.channels + begin + i);
        if (c.silu) total /= 1 + exponential(-total);
        AT(c.out + (span.first + token) * c.channels + begin + i) = total;
    }
    if (c.journal.inputs) for (long token = span.count; token < span.count + span.draft_count; token++)
        memcpy(c.journal.inputs + (span.first + token) * c.channels + begin, INPUT(token), width * sizeof *recent);
    EACH(row, c.kept) memcpy(recent + row * c.channels, INPUT(span.count + row - c.kept), width * sizeof *recent);
}

int convolve(const Convolution *c) {
    long items = c->span_count * ((c->channels + CHANNELS - 1) / CHANNELS);
    return parallel_for(convolve_channels, c, items, c->threads, 2 * c->tokens * c->channels), 0;
}

enum { BATCH = 64 };  // tokens whose factors are computed together

typedef struct {
    long threads;
    const float *qkv, *gates, *rates, *biases;
    float *states, *out;
    const Span *spans;
    Journal journal;
    long span_count, tokens, key_heads, key_dim, heads, value_dim;
} DeltaRule;

// What one token does to one head. The scales make its query and key unit vectors. A draft token notes its update.
typedef struct { const float *q, *k, *v; float q_scale, k_scale, q_dot_k, beta, decay, *noted_update; } Factors;

INLINE float dot(const float *a, const float *b, long count) {
    floats sums = {0};
    long i = 0;
    for (; i + LANES <= count; i += LANES) sums += AT(a + i) * AT(b + i);
    float total = sum_of(sums);
    for (; i < count; i++) total += a[i] * b[i];
    return total;
}

INLINE Factors factors_of(const DeltaRule *d, long token, long head) {
    long keys = d->key_heads * d->key_dim;
    const float *row = d->qkv + token * (2 * keys + d->heads * d->value_dim), *gates = d->gates + 2 * token * d->heads;
    Factors f = {.q = row + head / (d->heads / d->key_heads) * d->key_dim, .v = row + 2 * keys + head * d->value_dim};
    f.k = f.q + keys;
    f.q_scale = 1 / sqrtf((dot(f.q, f.q, d->key_dim) + 1e-6f) * d->key_dim);
    f.k_scale = 1 / sqrtf(dot(f.k, f.k, d->key_dim) + 1e-6f);
    f.q_dot_k = dot(f.q, f.k, d->key_dim);
    f.beta = 1 / (1 + expf(-gates[head]));
    float decay_input = gates[d->heads + head] + d->biases[head];
    f.decay = expf(d->rates[head] * softplus(decay_input));
    return f;
}

static void note_draft(const DeltaRule *d, long token, long head, Factors *f) {
    long group = d->heads / d->key_heads;
    if (head % group == 0) memcpy(d->journal.keys + (token * d->key_heads + head / group) * d->key_dim, f->k, d->key_dim * sizeof *f->k);
    d->journal.decays[token * d->heads + head] = f->decay;
    f->noted_update = d->journal.updates + (token * d->heads + head) * d->value_dim;
}

// One token's step on `vectors` of the columns. `from` may be `to`. The query reads the state before the update, in
// the same pass as the key, and the update's share is added afterwards.
INLINE void advance(const Factors *f, long key_dim, long column, int vectors, const float *from, long from_stride, float *to, long to_stride, float *out) {
    floats by_key[WIDE] = {0}, by_query[WIDE] = {0}, update[WIDE];
    EACH(row, key_dim) UNROLLED(v, vectors) {
        floats state = AT(from + row * from_stride + v * LANES);
        by_key[v] += state * f->k[row];
        by_query[v] += state * f->q[row];
    }
    float decay = f->decay;
    UNROLLED(v, vectors) {
        update[v] = (AT(f->v + column + v * LANES) - by_key[v] * (decay * f->k_scale)) * (f->beta * f->k_scale);
        AT(out + v * LANES) = V(fmadd_ps)(by_query[v], V(set1_ps)(decay), update[v] * f->q_dot_k) * f->q_scale;
        if (f->noted_update) AT(f->noted_update + column + v * LANES) = update[v];
    }
    EACH(row, key_dim) {
        floats key = V(set1_ps)(f->k[row]);
        UNROLLED(v, vectors) AT(to + row * to_stride + v * LANES) = V(fmadd_ps)(update[v], key, AT(from + row * from_stride + v * LANES) * decay);
    }
}

// Between a batch's first token and its last, the columns live in a compact copy.
static void advance_columns(const DeltaRule *d, const Factors *factors, long count, long committed, long column, long vectors, float *matrix, float *out) {
    float compact[d->key_dim * COLUMNS] __attribute__((aligned(64)));
    const float *from = matrix + column;
    long from_stride = d->value_dim;
    EACH(t, count) {
        float *to = t + 1 == committed ? matrix + column : compact, *own = out + t * d->heads * d->value_dim + column;
        long to_stride = to == compact ? COLUMNS : d->value_dim;
        if (vectors == WIDE) advance(factors + t, d->key_dim, column, WIDE, from, from_stride, to, to_stride, own);
        else advance(factors + t, d->key_dim, column, 1, from, from_stride, to, to_stride, own);
        from = to, from_stride = to_stride;
    }
}

static void advance_head(const void *job, long item) {
    const DeltaRule *d = job;
    const Span span = d->spans[item % d->span_count];
    if (!span.count) return;
    long head = item / d->span_count, size = d->key_dim * d->value_dim;
    float *matrix = d->states + (span.slot * d->heads + head) * size;
    if (!span.position) memset(matrix, 0, size * sizeof *matrix);
    else for (long i = 0; i < size; i += 16) __builtin_prefetch(matrix + i, 0, 2);  // in order, unlike the passes

    for (long done = 0; done < span.count; done += BATCH) {
        long committed = MIN(BATCH, span.count - done), count = committed + (done + committed == span.count ? span.draft_count : 0);
        Factors factors[count];
        EACH(t, count) factors[t] = factors_of(d, span.first + done + t, head);
        if (d->journal.keys) for (long t = committed; t < count; t++) note_draft(d, span.first + done + t, head, factors + t);
        float *out = d->out + ((span.first + done) * d->heads + head) * d->value_dim;
        for (long column = 0, vectors; column < d->value_dim; column += vectors * LANES) {
            vectors = column + COLUMNS <= d->value_dim ? WIDE : 1;
            advance_columns(d, factors, count, committed, column, vectors, matrix, out);
        }
    }
}

int delta_rule(const DeltaRule *d) {
    long cycles = d->tokens * d->heads * d->key_dim * d->value_dim / 4;
    return parallel_for(advance_head, d, d->span_count * d->heads, d->threads, cycles), 0;
}

// Here the states and the journal are those of all layers.
typedef struct {
    long threads;
    float *recent, *states;
    const Span *spans;
    const int32_t *accepted;
    Journal journal;
    long span_count, layers, slots, journal_tokens, channels, kept, key_heads, key_dim, heads, value_dim;
} Acceptance;

static void accept_inputs(const Acceptance *a, long slot, long first, long count) {
    float *recent = a->recent + slot * a->kept * a->channels;
    EACH(row, a->kept) {
        long token = count + row - a->kept;
        const float *from = token < 0 ? recent + (count + row) * a->channels : a->journal.inputs + (first + token) * a->channels;
        memcpy(recent + row * a->channels, from, a->channels * sizeof *recent);
    }
}

// It rounds as `advance` does.
static void accept_steps(const Acceptance a, long slot, long head, long first, long count) {
    float *matrix = a.states + (slot * a.heads + head) * a.key_dim * a.value_dim;
    long key_head = head / (a.heads / a.key_heads);
    EACH(row, a.key_dim) for (long token = first; token < first + count; token++) {
        floats key = V(set1_ps)(a.journal.keys[(token * a.key_heads + key_head) * a.key_dim + row]);
        float decay = a.journal.decays[token * a.heads + head], *state = matrix + row * a.value_dim;
        const float *update = a.journal.updates + (token * a.heads + head) * a.value_dim;
        for (long i = 0; i < a.value_dim; i += LANES) AT(state + i) = V(fmadd_ps)(AT(update + i), key, AT(state + i) * decay);
    }
}

// A layer of a sequence has a task for each head, and one for the convolution.
static void accept_part(const void *job, long item) {
    const Acceptance *a = job;
    long part = item / a->span_count % (a->heads + 1), layer = item / a->span_count / (a->heads + 1);
    const Span span = a->spans[item % a->span_count];
    long count = MIN(a->accepted[item % a->span_count], span.draft_count);
    if (count <= 0) return;
    long slot = layer * a->slots + span.slot, first = layer * a->journal_tokens + span.first + span.count;
    if (part == a->heads) accept_inputs(a, slot, first, count);
    else accept_steps(*a, slot, part, first, count);
}

int accept_drafts(const Acceptance *a) {
    long cycles = a->layers * a->heads * a->key_dim * a->value_dim / 4;
    return parallel_for(accept_part, a, a->span_count * a->layers * (a->heads + 1), a->threads, cycles), 0;
}
