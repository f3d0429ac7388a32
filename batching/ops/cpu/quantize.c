// --load-in-8bit and --load-in-4bit: rows of floats to blocks. checkpoint/quant/round_to_nearest.py has the references.
#include "matmul.h"

#define LEAST_SCALE 0x1p-24f  // that fp16 holds

typedef struct {
    long threads;
    const char *from;
    uint8_t *to;
    long type, rows, inputs, stride, bits;
} Quantize;

INLINE __m256i nearest(__m256 x, float low, float high) {
    return _mm256_cvtps_epi32(_mm256_min_ps(_mm256_max_ps(x, _mm256_set1_ps(low)), _mm256_set1_ps(high)));
}

// Of all lanes, in all lanes.
#define ACROSS(operation, x)                                 \
    x = operation(x, _mm256_permute2f128_ps(x, x, 1));       \
    x = operation(x, _mm256_shuffle_ps(x, x, 0x4E));         \
    x = operation(x, _mm256_shuffle_ps(x, x, 0xB1))

INLINE float store_scale(float scale, uint8_t *block) {
    uint16_t half = _cvtss_sh(scale, _MM_FROUND_TO_NEAREST_INT);
    memcpy(block, &half, sizeof half);
    return _cvtsh_ss(half);
}

INLINE void to_q8_0(const __m256 x[4], uint8_t *block) {
    float wanted = largest_magnitude(x)[0] / 127;
    float scale = store_scale(wanted < LEAST_SCALE ? LEAST_SCALE : wanted, block);
    __m256i integers[4];
    UNROLLED(i, 4) integers[i] = nearest(x[i] / scale, -128, 127);
    _mm256_storeu_si256((void *)(block + 2), as_bytes(integers));
}

INLINE void to_q4_zero(const __m256 x[4], uint8_t *block) {
    __m256 low = {0}, high = {0}, products = {0}, squares = {0};
    UNROLLED(i, 4) low = _mm256_min_ps(low, x[i]), high = _mm256_max_ps(high, x[i]);
    ACROSS(_mm256_min_ps, low);
    ACROSS(_mm256_max_ps, high);
    float step = MAX((high[0] - low[0]) / 15, LEAST_SCALE);
    int zero = _mm_cvtss_si32(_mm_set_ss(-low[0] / step));
    __m256i integers[4];
    UNROLLED(i, 4) {
        integers[i] = nearest(x[i] / step, -zero, 15 - zero);
        __m256 values = _mm256_cvtepi32_ps(integers[i]);
        products += values * x[i];
        squares += values * values;
    }
    ACROSS(_mm256_add_ps, products);
    ACROSS(_mm256_add_ps, squares);
    store_scale(products[0] / MAX(squares[0], 1), block);
    block[2] = zero;
    __m256i fields = _mm256_add_epi8(as_bytes(integers), _mm256_set1_epi8(zero));
    _mm_storeu_si128((void *)(block + 3), _mm256_castsi256_si128(fields) | _mm_slli_epi16(_mm256_extracti128_si256(fields, 1), 4));
}

static void quantize_row(const void *job, long row) {
    const Quantize q = *(const Quantize *)job;
    long blocks = q.inputs / CHUNK;
    EACH(block, blocks) {
        union { floats wide[CHUNK / LANES]; __m256 eights[4]; } x;
        UNROLLED(v, CHUNK / LANES) x.wide[v] = load_floats(q.from + row * q.stride, q.type, block * CHUNK + v * LANES);
        if (q.bits == 8) to_q8_0(x.eights, q.to + (row * blocks + block) * 34);
        else to_q4_zero(x.eights, q.to + (row * blocks + block) * 19);
    }
}

int quantize(const Quantize *q) { return parallel_for(quantize_row, q, q->rows, q->threads, q->rows * q->inputs), 0; }
