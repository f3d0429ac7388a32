// What the kernels of recurrent layers share. ops/reference/gated_delta_net.py describes both.
#pragma once
#include "vectors.h"

// One sequence's part of a step. Its draft tokens follow the others, and leave its slot as it is.
typedef struct { int32_t first, count, slot, position, draft_count; } Span;

// What draft tokens would do to their slots, by their index in the step. Without a journal these are null.
typedef struct { float *inputs, *keys, *updates, *decays; } Journal;

enum { WIDE = 4, COLUMNS = WIDE * LANES };  // of a state, which then fit the first-level cache

INLINE float softplus(float x) { return MAX(x, 0) + log1pf(expf(-fabsf(x))); }
