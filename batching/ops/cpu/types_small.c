// Decoders of the types with short blocks. checkpoint/quant/ggml.py has their references.
#include "matmul_blocks.h"

// The first word holds a scale, and above it what is added to each weight.
INLINE void set_scale_and_addend(const Block *block, Decoded *to) {
    to->scales[0] = from_low_halves(block->words[0]);
    to->offsets[0] = -from_low_halves(block->words[0] >> 16);
}

// A word of fifth bits, and then the nibbles.
INLINE void five_bits(const ints *words, Decoded *to) {
    UNROLLED(i, QUADS) to->quads[i] = nibbles_of(words + 1, i) | bit_to_a_byte(words[0] >> 4 * i) << 4;
}

DECODER(Q4_0, .weights = 32, .size = 18, .group = 32, .largest = 15) {
    UNROLLED(i, QUADS) to->quads[i] = nibbles_of(block->words, i);
    set_scale(to, 0, scale_in_rest(block), 8);
}

DECODER(Q4_ZERO, .weights = 32, .size = 19, .group = 32, .largest = 15) {
    UNROLLED(i, QUADS) to->quads[i] = nibbles_of(block->words, i);
    to->scales[0] = scale_in_rest(block);
    to->offsets[0] = to->scales[0] * load_floats(block->rest + 2 * LANES, UINT8, 0);
}

DECODER(Q4_1, .weights = 32, .size = 20, .group = 32, .largest = 15) {
    UNROLLED(i, QUADS) to->quads[i] = nibbles_of(block->words + 1, i);
    set_scale_and_addend(block, to);
}

DECODER(Q5_0, .weights = 32, .size = 22, .group = 32, .largest = 31) {
    five_bits(block->words, to);
    set_scale(to, 0, scale_in_rest(block), 16);
}

DECODER(Q5_1, .weights = 32, .size = 24, .group = 32, .largest = 31) {
    five_bits(block->words + 1, to);
    set_scale_and_addend(block, to);
}

DECODER(IQ4_NL, .weights = 32, .size = 18, .group = 32, .largest = SIGNED) {
    UNROLLED(i, QUADS) to->quads[i] = look_up_bytes(block->codebook, nibbles_of(block->words, i));
    to->scales[0] = scale_in_rest(block);
}

// The codebook of these two is twice E2M1, which makes whole numbers from -12 to 12.

DECODER(MXFP4, .weights = 32, .size = 17, .group = 32, .largest = 24) {
    UNROLLED(i, QUADS) to->quads[i] = look_up_bytes(block->codebook + 12, nibbles_of(block->words, i));
    ints exponent = (ints)V(cvtps_epi32)(load_floats(block->rest, UINT8, 0));
    set_scale(to, 0, (floats)(exponent << 23) * 0.5f, 12);
}

DECODER(NVFP4, .weights = 64, .size = 36, .group = 16, .largest = 24) {
    UNROLLED(half, 2) {
        int group = 2 * chunk + half;
        UNROLLED(i, 4) {
            ints nibbles = bits_of_bytes(block->words[1 + 2 * group + i % 2], i / 2 * 4, 4, 0);
            to->quads[4 * half + i] = look_up_bytes(block->codebook + 12, nibbles);
        }
        // Unsigned E4M3 is the top of an fp16 that is 256 times smaller. Its NaN counts as zero.
        ints scale = bits_of(block->words, 8 * group, 8);
        set_scale(to, half, from_low_halves((scale & 127 & (scale != 127)) << 7) * 128, 12);
    }
}
