// A matrix of any of ggml's types times a global scale, as NVFP4 has. Each expert of a stack has its own.
#include "matmul.h"

typedef struct {
    Kernel *kernel;
    Reader *reader;
    const void *matrix;
    const float *global_scales;  // [experts]
    long expert_outputs;         // with their padding
} Scaled;

// The totals start at zero, so they hold this matrix's sums alone.
void multiply_scaled(const void *matrix, long first, long count, const Band *band, floats totals[][WIDE]) {
    const Scaled *m = matrix;
    m->kernel(m->matrix, first, count, band, totals);
    float scale = m->global_scales[first / m->expert_outputs];
    EACH(row, band->rows) UNROLLED(v, WIDE) totals[row][v] *= scale;
}

void read_scaled(const void *matrix, long output, long inputs, float *weights) {
    const Scaled *m = matrix;
    m->reader(m->matrix, output, inputs, weights);
    EACH(input, inputs) weights[input] *= m->global_scales[output / m->expert_outputs];
}
