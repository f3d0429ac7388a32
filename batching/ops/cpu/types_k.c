// Decoders of the K-quants, and of the other types that have 256 weights to a block and no grid.
#include "matmul_blocks.h"

// A bit plane: thirty-two bytes hold a chunk in their lowest bits, the next chunk in the bits above, and so on.
INLINE ints plane(const ints *words, int bits, int chunk, int quad, int to) {
    int sharing = 8 / bits;
    return bits_of_bytes(words[chunk / sharing * QUADS + quad], chunk % sharing * bits, bits, to);
}

INLINE void set_scale_and_minimum(Decoded *to, int half, ints factors, ints scale, ints minimum) {
    to->scales[half] = from_low_halves(factors) * as_floats(scale);
    to->offsets[half] = from_low_halves(factors >> 16) * as_floats(minimum);
}

// Eight scales and eight minimums of six bits. The last four of each keep their top bits above the first four.
INLINE void set_six_bit_pair(const ints *words, int chunk, Decoded *to) {
    ints pair[2];
    UNROLLED(i, 2) {
        ints late = bits_of_bytes(words[3], 4 * i, 4, 0) | bits_of_bytes(words[1 + i], 6, 2, 4);
        pair[i] = (chunk < 4 ? words[1 + i] : late) >> chunk % 4 * 8 & 63;
    }
    set_scale_and_minimum(to, 0, words[0], pair[0], pair[1]);
}

DECODER(Q2_K, .weights = 256, .size = 84, .group = 16, .largest = 3) {
    const ints *words = block->words;
    UNROLLED(i, QUADS) to->quads[i] = plane(words + 4, 2, chunk, i, 0);
    UNROLLED(half, 2) {
        int at = 8 * (2 * chunk + half);
        set_scale_and_minimum(to, half, words[20], bits_of(words, at, 4), bits_of(words, at + 4, 4));
    }
}

DECODER(Q3_K, .weights = 256, .size = 110, .group = 16, .largest = 7) {
    const ints *words = block->words;
    UNROLLED(i, QUADS) to->quads[i] = plane(words + 8, 2, chunk, i, 0) | plane(words, 1, chunk, i, 2);
    UNROLLED(half, 2) {
        int group = 2 * chunk + half;
        ints low = bits_of(words + 24, group % 8 * 8 + group / 8 * 4, 4);
        ints high = bits_of(words + 26, group % 4 * 8 + group / 4 * 2, 2);
        set_scale(to, half, scale_in_rest(block) * as_floats((low | high << 4) - 32), 4);
    }
}

DECODER(Q4_K, .weights = 256, .size = 144, .group = 32, .largest = 15) {
    UNROLLED(i, QUADS) to->quads[i] = plane(block->words + 4, 4, chunk, i, 0);
    set_six_bit_pair(block->words, chunk, to);
}

DECODER(Q5_K, .weights = 256, .size = 176, .group = 32, .largest = 31) {
    UNROLLED(i, QUADS) to->quads[i] = plane(block->words + 12, 4, chunk, i, 0) | plane(block->words + 4, 1, chunk, i, 4);
    set_six_bit_pair(block->words, chunk, to);
}

DECODER(Q6_K, .weights = 256, .size = 210, .group = 16, .largest = 63) {
    const ints *words = block->words, *low = words + chunk / 4 * 16 + chunk % 2 * 8;
    UNROLLED(i, QUADS) to->quads[i] = bits_of_bytes(low[i], chunk / 2 % 2 * 4, 4, 0) | plane(words + 32, 2, chunk, i, 4);
    UNROLLED(half, 2) {
        int group = 2 * chunk + half;
        ints scale = words[48 + group / 4] << (24 - group % 4 * 8) >> 24;
        set_scale(to, half, scale_in_rest(block) * as_floats(scale), 32);
    }
}

DECODER(IQ4_XS, .weights = 256, .size = 136, .group = 32, .largest = SIGNED) {
    const ints *words = block->words;
    UNROLLED(i, QUADS) to->quads[i] = look_up_bytes(block->codebook, nibbles_of(words + 2 + 4 * chunk, i));
    ints scale = bits_of(words + 1, 4 * chunk, 4) | bits_of(words, 16 + 2 * chunk, 2) << 4;
    to->scales[0] = from_low_halves(words[0]) * as_floats(scale - 32);
}

// A byte is a fraction in base 3. Multiplying it by 3 moves its next digit up.
INLINE ints ternary_digits(ints words, int place) {
    const uint16_t power = place < 1 ? 1 : place < 2 ? 3 : place < 3 ? 9 : place < 4 ? 27 : 81;
    shorts even = (shorts)words * power & 255, odd = ((shorts)words >> 8) * power & 255;
    return (ints)(even * 3 >> 8 | (odd * 3 & 0xFF00));
}

DECODER(TQ1_0, .weights = 256, .size = 54, .group = 32, .largest = 2) {
    UNROLLED(i, QUADS) {
        int quad = chunk * QUADS + i;  // spans of 32, 16 and 4 bytes follow each other
        int word = quad < 40 ? quad % 8 : quad < 60 ? 8 + quad % 4 : 12;
        int place = quad < 40 ? quad / 8 : quad < 60 ? quad / 4 - 10 : quad - 60;
        to->quads[i] = ternary_digits(block->words[word], place);
    }
    set_scale(to, 0, scale_in_rest(block), 1);
}

DECODER(TQ2_0, .weights = 256, .size = 66, .group = 32, .largest = 3) {
    UNROLLED(i, QUADS) to->quads[i] = plane(block->words, 2, chunk, i, 0);
    set_scale(to, 0, scale_in_rest(block), 1);
}
