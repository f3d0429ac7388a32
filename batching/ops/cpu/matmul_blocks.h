// 8-bit activations times weights in blocks, for any type that has a decoder. The types_*.c files hold those.
//
// A decoder unpacks 32 inputs of a strip once, and all the band's rows then pass by them.
#pragma once
#include "matmul.h"

enum { QUADS = CHUNK / 4, PREFETCH_BYTES = 3072 };  // how far ahead
enum { SIGNED = 0 };
enum { TILE_ROWS = 4, TILE_STRIPS = 16 / LANES };  // the largest tile's rows and strips
enum { MANY_ROWS = 24 };                  // which repay that tile's decoding into memory

// One block of a strip.
typedef struct {
    const ints *words;
    const char *rest;
    bytes codebook;  // in each 16 bytes
    const int32_t *grid;
} Block;

// A chunk of weights: each is its byte * scale - offset. A byte of `quads[i]` is one of inputs 4i to 4i + 3.
typedef struct {
    ints quads[QUADS];
    floats scales[2], offsets[2];  // the second is for the chunk's second half, where the type has groups of 16
} Decoded;

typedef struct {
    void (*decode)(const Block *block, int chunk, Decoded *to);
    int weights, size;  // of a block
    int group;          // the inputs that share a scale: 16, or 32 for that many or more
    int largest;        // of the decoded bytes, or SIGNED if they are signed and have no offset
} Type;

// What decoders are made of.

#define IN_BYTES(value) ((int32_t)(0x01010101u * (value)))
// In each byte, `count` bits from bit `first` on, moved to bit `to`.
INLINE ints bits_of_bytes(ints words, int first, int count, int to) {
    return (first >= to ? words >> (first - to) : words << (to - first)) & IN_BYTES(((1 << count) - 1) << to);
}
// `count` bits from bit `first` on, of a sequence of words.
INLINE ints bits_of(const ints *words, int first, int count) { return words[first / 32] >> first % 32 & ((1 << count) - 1); }
INLINE floats as_floats(ints integers) { return V(cvtepi32_ps)((raw)integers); }
INLINE floats scale_in_rest(const Block *block) { return load_floats(block->rest, FLOAT16, 0); }
INLINE ints look_up_bytes(bytes codebook, ints indices) { return (ints)V(shuffle_epi8)((raw)codebook, (raw)indices); }
// The four lowest bits of each lane, one to a byte.
INLINE ints bit_to_a_byte(ints nibbles) { return (nibbles & 15) * 0x00204081 & IN_BYTES(1); }
// Sixteen bytes hold inputs 0 to 15 in their low nibbles, and the others in their high ones.
INLINE ints nibbles_of(const ints *words, int quad) { return bits_of_bytes(words[quad % 4], quad / 4 * 4, 4, 0); }

INLINE void set_scale(Decoded *to, int half, floats scale, float zero) {
    to->scales[half] = scale;
    to->offsets[half] = scale * zero;
}

// The kernel.

#if defined __AVX512VNNI__
#define ADD_QUADS _mm512_dpbusd_epi32
#elif defined __AVXVNNI__
#define ADD_QUADS _mm256_dpbusd_avx_epi32
#endif

INLINE raw with_signs_of(raw weights, raw x) {
#if LANES == 16
    return _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(weights), _mm512_setzero_si512(), x);
#else
    return _mm256_sign_epi8(x, weights);
#endif
}

// A tile is a few strips by a few rows. They go in step, so that none waits for its own sums, and share their loads.
#define EACH_IN_TILE(s, t) UNROLLED(t, rows) UNROLLED(s, strips)

// One group of each row's chunk times the weights.
// The processor multiplies unsigned bytes by signed ones, and adds them in pairs or, with VNNI, in fours.
INLINE void dot(const Type type, const Decoded *w, int strips, int half, const Chunk8 *x, int rows, ints totals[TILE_ROWS][TILE_STRIPS]) {
    const int quads = type.group / 4;
    EACH_IN_TILE(s, t) totals[t][s] = (ints){0};
#ifdef ADD_QUADS
    UNROLLED(i, quads) EACH_IN_TILE(s, t)
        totals[t][s] = (ints)ADD_QUADS((raw)totals[t][s], (raw)w[s].quads[4 * half + i], V(set1_epi32)(x[t].quads[4 * half + i]));
#else
    const int room = type.largest == SIGNED ? 1 : INT16_MAX / (2 * 127 * type.largest);  // for pairs, in 16 bits
    const int together = MIN(quads, room >= 8 ? 8 : room >= 4 ? 4 : room >= 2 ? 2 : 1);
    shorts pairs[TILE_ROWS][TILE_STRIPS];
    UNROLLED(i, quads) EACH_IN_TILE(s, t) {
        raw own = (raw)w[s].quads[4 * half + i], given = V(set1_epi32)(x[t].quads[4 * half + i]);
        if (type.largest == SIGNED) given = with_signs_of(own, given), own = V(abs_epi8)(own);
        if (i % together) pairs[t][s] += (shorts)V(maddubs_epi16)(own, given);
        else pairs[t][s] = (shorts)V(maddubs_epi16)(own, given);
        IN_ORDER(pairs[t][s]);
        if ((i + 1) % together) continue;
        totals[t][s] += (ints)V(madd_epi16)((raw)pairs[t][s], V(set1_epi16)(1));
        IN_ORDER(totals[t][s]);
    }
#endif
}

INLINE void add_tile(const Type type, const Decoded *w, int strips, const Chunk8 *x, int rows, floats *totals) {
    floats sums[TILE_ROWS][TILE_STRIPS];
    UNROLLED(half, CHUNK / type.group) {
        ints integers[TILE_ROWS][TILE_STRIPS];
        dot(type, w, strips, half, x, rows, integers);
        EACH_IN_TILE(s, t) {
            if (half) sums[t][s] = V(fmadd_ps)(as_floats(integers[t][s]), w[s].scales[1], sums[t][s]);
            else sums[t][s] = as_floats(integers[t][s]) * w[s].scales[0];
        }
    }
    EACH_IN_TILE(s, t) {
        floats total = totals[t * WIDE + s];
        if (type.largest != SIGNED) UNROLLED(half, CHUNK / type.group)
            total = V(fnmadd_ps)(w[s].offsets[half], V(set1_ps)(x[t].sums[type.group == 16 ? half : 2]), total);
        totals[t * WIDE + s] = V(fmadd_ps)(sums[t][s], V(set1_ps)(x[t].scale), total);
    }
}

INLINE Block block_at(const Type type, const Strips *m, const char *data) {
    Block block = {(const ints *)data, data + type.size / 4 * sizeof(ints), .grid = (const int32_t *)m->table + 4};
    UNROLLED(i, LANES / 4) memcpy((char *)&block.codebook + 16 * i, m->table, 16);
    return block;
}

// Each chunk asks for its share of the bytes that lie ahead. The compiler would gather built-in prefetches at the
// start of a block, and so many at once stall the processor.
INLINE void prefetch_share(const Type type, const char *block, int chunk) {
    const int share = type.size * LANES * CHUNK / type.weights;
    UNROLLED(line, (share + 63) / 64) __asm__ volatile("prefetcht0 %0" ::"m"(block[PREFETCH_BYTES + chunk * share + 64 * line]));
}

INLINE void add_chunk(const Type stored, Block block, const char *data, long row_bytes, int chunk, int strips, int tile_rows, const Chunk8 *x, long rows, floats *totals) {
    Type type = stored;
#ifdef ADD_QUADS
    if (type.largest == SIGNED) type.largest = 255;  // VNNI has room for them as unsigned bytes
#endif
    Decoded w[TILE_STRIPS];
    UNROLLED(s, strips) {
        const char *own = data + s * LANES * row_bytes;
        block.words = (const ints *)own, block.rest = own + type.size / 4 * sizeof(ints);
        prefetch_share(type, own, chunk);
        stored.decode(&block, chunk, w + s);
        if (type.largest == stored.largest) continue;
        UNROLLED(i, QUADS) w[s].quads[i] ^= IN_BYTES(128);
        set_scale(w + s, 0, w[s].scales[0], 128);
    }
    long row = 0;
    for (; row + tile_rows <= rows; row += tile_rows) {
        if (strips > 1) __asm__ volatile("" : "+m"(w));  // they are too many for the registers
        add_tile(type, w, strips, x + row, tile_rows, totals + row * WIDE);
    }
    EACH(left, rows % tile_rows) add_tile(type, w, strips, x + row + left, 1, totals + (row + left) * WIDE);
}

INLINE void add_strips(const Type type, const Strips m, long first, int strips, int tile_rows, const Band band, long rows, floats *totals) {
    const char *data = m.data + first * m.row_bytes;
    const Chunk8 *x = band.in_8_bits;
    const Block block = block_at(type, &m, data);
    const int chunks = type.weights / CHUNK;
    for (long done = 0; done < band.inputs; done += type.weights, data += type.size * LANES, x += chunks * rows) {
        // Unrolling speeds up the decoding, which many rows hardly notice.
        if (tile_rows == TILE_ROWS) EACH(chunk, chunks) add_chunk(type, block, data, m.row_bytes, chunk, strips, tile_rows, x + chunk * rows, rows, totals);
        else UNROLLED(chunk, chunks) add_chunk(type, block, data, m.row_bytes, chunk, strips, tile_rows, x + chunk * rows, rows, totals);
    }
}

INLINE void multiply_blocks(const Type type, const Strips *m, long first, long count, const Band *band, floats totals[][WIDE]) {
    if (band->rows >= MANY_ROWS) {
        for (long strip = 0; strip * LANES < count; strip += TILE_STRIPS)
            add_strips(type, *m, first + strip * LANES, TILE_STRIPS, TILE_ROWS, *band, band->rows, totals[0] + strip);
        return;
    }
    // With few rows, one strip's weights stay in registers, and memory is read fastest in a single stream.
    for (long strip = 0; strip * LANES < count; strip++) {
        if (band->rows > 1) {
            add_strips(type, *m, first + strip * LANES, 1, 2, *band, band->rows, totals[0] + strip);
        } else {
            floats total = {0};  // which can then stay in a register too
            add_strips(type, *m, first + strip * LANES, 1, 1, *band, 1, &total);
            totals[0][strip] += total;
        }
    }
}

INLINE void read_blocks(const Type type, const Strips *m, long output, long inputs, float *out) {
    long lane = output % LANES;
    const char *strip = m->data + (output - lane) * m->row_bytes;
    for (long input = 0; input < inputs; input += CHUNK) {
        Block block = block_at(type, m, strip + input / type.weights * type.size * LANES);
        Decoded w;
        type.decode(&block, input % type.weights / CHUNK, &w);
        EACH(i, CHUNK) {
            int8_t byte = w.quads[i / 4][lane] >> i % 4 * 8;
            float scaled = byte * w.scales[i / type.group][lane];
            out[input + i] = type.largest == SIGNED ? scaled : scaled - w.offsets[i / type.group][lane];
        }
    }
}

// Declares a type and its two kernels. The body of its decoder follows.
#define DECODER(name, ...)                                                                                  \
    INLINE void decode_##name(const Block *block, int chunk, Decoded *to);                                  \
    void multiply_##name(const void *m, long first, long count, const Band *band, floats totals[][WIDE]) { \
        multiply_blocks((Type){decode_##name, __VA_ARGS__}, m, first, count, band, totals);                 \
    }                                                                                                       \
    void read_##name(const void *m, long output, long inputs, float *out) {                                 \
        read_blocks((Type){decode_##name, __VA_ARGS__}, m, output, inputs, out);                            \
    }                                                                                                       \
    INLINE void decode_##name(const Block *block, int chunk, Decoded *to)
