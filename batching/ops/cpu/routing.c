// MoE routing: picks each token's top-k experts, and sums what they return. ops/reference/moe.py has the references.
#include "vectors.h"

typedef struct {
    long threads;
    const float *logits, *expert_scales;
    int32_t *experts;
    float *weights;
    long tokens, count, stride, top_k, renormalize;
} Route;

static void route_token(const void *job, long token) {
    const Route r = *(const Route *)job;
    const float *logits = r.logits + token * r.stride;
    int32_t *experts = r.experts + token * r.top_k;
    float *weights = r.weights + token * r.top_k;

    // An insertion sort of the best so far. Of equal logits the first wins, and NaN counts as the lowest.
    float best[r.top_k];
    EACH(expert, r.count) {
        float logit = isnan(logits[expert]) ? -INFINITY : logits[expert];
        if (expert >= r.top_k && logit <= best[r.top_k - 1]) continue;
        long rank = MIN(expert, r.top_k - 1);
        for (; rank && logit > best[rank - 1]; rank--) best[rank] = best[rank - 1], experts[rank] = experts[rank - 1];
        best[rank] = logit, experts[rank] = expert;
    }

    float total = 0;
    EACH(rank, r.top_k) weights[rank] = expf(logits[experts[rank]] - best[0]);
    if (r.renormalize) EACH(rank, r.top_k) total += weights[rank];
    else EACH(expert, r.count) total += expf(logits[expert] - best[0]);
    EACH(rank, r.top_k) weights[rank] *= (r.expert_scales ? r.expert_scales[experts[rank]] : 1) / total;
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
    float gate = c.shared ? 1 / (1 + expf(-c.shared_gate[token * c.gate_stride])) : 0;
    for (long i = 0; i < c.width; i += LANES) {
        floats total = {0};
        for (long slot = token * c.top_k; slot < (token + 1) * c.top_k; slot++) total += AT(c.slots + slot * c.width + i) * c.weights[slot];
        if (c.shared) total += AT(c.shared + token * c.width + i) * gate;
        AT(c.out + token * c.width + i) = total;
    }
}

int combine(const Combine *c) { return parallel_for(combine_token, c, c->tokens, c->threads, c->tokens * c->top_k * c->width / 4), 0; }
