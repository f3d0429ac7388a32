// MoE routing: picks each token's top-k experts, and sums what they return. ops/reference/moe.py has the references.
#include "vectors.h"

typedef struct {
    long threads;
    const float *logits, *expert_scales, *bias;
    int32_t *experts;
    float *weights;
    long tokens, count, stride, top_k, renormalize, sigmoid, groups, top_groups;
} Route;

// The indices of the `top` highest values, by an insertion sort. Of equal values the first wins, and NaN is the lowest.
static void choose_best(const float *values, long count, int32_t *chosen, long top) {
    float best[top];
    EACH(index, count) {
        float value = isnan(values[index]) ? -INFINITY : values[index];
        if (index >= top && value <= best[top - 1]) continue;
        long rank = MIN(index, top - 1);
        for (; rank && value > best[rank - 1]; rank--) best[rank] = best[rank - 1], chosen[rank] = chosen[rank - 1];
        best[rank] = value, chosen[rank] = index;
    }
}

static void keep_best_groups(const Route *r, float *merits) {
    long size = r->count / r->groups;
    float group_merits[r->groups];
    EACH(group, r->groups) {
        const float *own = merits + group * size;
        int32_t best[2];
        choose_best(own, size, best, r->sigmoid ? 2 : 1);
        group_merits[group] = own[best[0]] + (r->sigmoid ? own[best[1]] : 0);
    }
    int32_t ranked[r->groups];
    choose_best(group_merits, r->groups, ranked, r->groups);
    for (long rank = r->top_groups; rank < r->groups; rank++) EACH(i, size) merits[ranked[rank] * size + i] = -INFINITY;
}

static float sigmoid_score(float logit) { return 1 / (1 + expf(-logit)); }

// For a router whose logits are not in the order of its choice, because of a bias or of groups.
static void choose_by_scores(const Route *r, const float *logits, int32_t *experts, float *weights) {
    float scores[r->count], merits[r->count];
    if (r->sigmoid) {
        EACH(expert, r->count) scores[expert] = sigmoid_score(logits[expert]);
    } else {
        float highest = -INFINITY, total = 0;
        EACH(expert, r->count) highest = fmaxf(highest, logits[expert]);
        EACH(expert, r->count) total += scores[expert] = expf(logits[expert] - highest);
        EACH(expert, r->count) scores[expert] /= total;
    }
    EACH(expert, r->count) merits[expert] = scores[expert] + (r->bias ? r->bias[expert] : 0);
    if (r->top_groups < r->groups) keep_best_groups(r, merits);
    choose_best(merits, r->count, experts, r->top_k);
    EACH(rank, r->top_k) weights[rank] = scores[experts[rank]];
}

// It scores only the chosen experts, unless a softmax needs the sum over all.
static void choose_by_logits(const Route *r, const float *logits, int32_t *experts, float *weights) {
    choose_best(logits, r->count, experts, r->top_k);
    if (r->sigmoid) {
        EACH(rank, r->top_k) weights[rank] = sigmoid_score(logits[experts[rank]]);
        return;
    }
    float highest = logits[experts[0]], total = r->renormalize ? 1 : 0;
    if (!r->renormalize) EACH(expert, r->count) total += expf(logits[expert] - highest);
    EACH(rank, r->top_k) weights[rank] = expf(logits[experts[rank]] - highest) / total;
}

static void route_token(const void *job, long token) {
    const Route *r = job;
    const float *logits = r->logits + token * r->stride;
    int32_t *experts = r->experts + token * r->top_k;
    float *weights = r->weights + token * r->top_k;
    if (r->bias || r->top_groups < r->groups) choose_by_scores(r, logits, experts, weights);
    else choose_by_logits(r, logits, experts, weights);

    float total = r->renormalize ? 1e-20f : 1;  // sigmoids can all be 0
    if (r->renormalize) EACH(rank, r->top_k) total += weights[rank];
    EACH(rank, r->top_k) weights[rank] *= (r->expert_scales ? r->expert_scales[experts[rank]] : 1) / total;
}

int route(const Route *r) { return parallel_for(route_token, r, r->tokens, r->threads, 4 * r->tokens * r->count), 0; }

typedef struct {
    long threads;
    const float *slots, *weights, *shared, *shared_gate;
    float *out;
    long tokens, top_k, width, gate_stride;
} Combine;

static void combine_token(const void *job, long token) {
    const Combine c = *(const Combine *)job;
    float gate = c.shared_gate ? sigmoid_score(c.shared_gate[token * c.gate_stride]) : 1;
    for (long i = 0; i < c.width; i += LANES) {
        floats total = {0};
        for (long slot = token * c.top_k; slot < (token + 1) * c.top_k; slot++) total += AT(c.slots + slot * c.width + i) * c.weights[slot];
        if (c.shared) total += AT(c.shared + token * c.width + i) * gate;
        AT(c.out + token * c.width + i) = total;
    }
}

int combine(const Combine *c) { return parallel_for(combine_token, c, c->tokens, c->threads, c->tokens * c->top_k * c->width / 4), 0; }
