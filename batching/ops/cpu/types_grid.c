// Decoders of IQ1, IQ2 and IQ3. checkpoint/quant/ggml_grids.py has their references.
//
// A grid is ggml's word for a codebook whose entries are vectors of 4 or 8 weights.
// A word of the grid holds a 3-bit code for each of an entry's weights: the first four in its bytes' low nibbles, and
// any others in the high ones. With a sign as its fourth bit, a code is an index into the codebook.
#include "matmul_blocks.h"

INLINE ints entries_at(const Block *block, ints indices) {
#if LANES == 16
    return (ints)_mm512_i32gather_epi32((raw)indices, block->grid, 4);
#else
    return (ints)_mm256_i32gather_epi32(block->grid, (raw)indices, 4);
#endif
}

// `zero` makes the codebook's values unsigned.
INLINE ints signed_quad(const Block *block, ints codes, ints signs, int zero) {
    return look_up_bytes(block->codebook + (uint8_t)zero, codes | bit_to_a_byte(signs) << 3);
}

INLINE void set_eight(const Block *block, ints index, ints signs, int zero, ints quads[2]) {
    ints entries = entries_at(block, index);
    UNROLLED(i, 2) quads[i] = signed_quad(block, bits_of_bytes(entries, 4 * i, 3, 0), signs >> 4 * i, zero);
}

// The eighth sign makes the count of negative weights even.
INLINE ints with_parity(ints seven) {
    ints parity = seven ^ seven >> 4;
    parity ^= parity >> 2;
    return seven | (parity ^ parity >> 1) << 7;
}

// A group's scale is twice its small scale plus one, times the block's.
INLINE void set_odd_scale(Decoded *to, int half, floats of_block, ints small, int zero) {
    set_scale(to, half, of_block * as_floats(2 * small + 1), zero);
}

DECODER(IQ2_XXS, .weights = 256, .size = 66, .group = 32, .largest = 86) {
    const ints *words = block->words + 2 * chunk;
    UNROLLED(i, 4) set_eight(block, bits_of(words, 8 * i, 8), with_parity(bits_of(words + 1, 7 * i, 7)), 43, to->quads + 2 * i);
    set_odd_scale(to, 0, scale_in_rest(block) * 0.125f, bits_of(words + 1, 28, 4), 43);
}

DECODER(IQ2_XS, .weights = 256, .size = 74, .group = 16, .largest = 86) {
    const ints *words = block->words + 2 * chunk;
    UNROLLED(i, 4) set_eight(block, bits_of(words, 16 * i, 9), with_parity(bits_of(words, 16 * i + 9, 7)), 43, to->quads + 2 * i);
    UNROLLED(half, 2) set_odd_scale(to, half, scale_in_rest(block) * 0.125f, bits_of(block->words + 16, 8 * chunk + 4 * half, 4), 43);
}

DECODER(IQ2_S, .weights = 256, .size = 82, .group = 16, .largest = 86) {
    const ints *words = block->words;
    UNROLLED(i, 4) {
        int eight = 4 * chunk + i;
        ints index = bits_of(words, 8 * eight, 8) | bits_of(words + 16, 2 * eight, 2) << 8;
        set_eight(block, index, bits_of(words + 8, 8 * eight, 8), 43, to->quads + 2 * i);
    }
    UNROLLED(half, 2) set_odd_scale(to, half, scale_in_rest(block) * 0.125f, bits_of(words + 18, 8 * chunk + 4 * half, 4), 43);
}

DECODER(IQ3_XXS, .weights = 256, .size = 98, .group = 32, .largest = 124) {
    const ints *indices = block->words + 2 * chunk, *signs = block->words + 16 + chunk;
    UNROLLED(i, QUADS) {
        ints own = with_parity(bits_of(signs, i / 2 * 7, 7)) >> i % 2 * 4;
        to->quads[i] = signed_quad(block, entries_at(block, bits_of(indices, 8 * i, 8)), own, 62);
    }
    set_odd_scale(to, 0, scale_in_rest(block) * 0.25f, bits_of(signs, 28, 4), 62);
}

DECODER(IQ3_S, .weights = 256, .size = 110, .group = 32, .largest = 30) {
    const ints *words = block->words;
    UNROLLED(i, QUADS) {
        int quad = QUADS * chunk + i;
        ints index = bits_of(words, 8 * quad, 8) | bits_of(words + 16, quad, 1) << 8;
        to->quads[i] = signed_quad(block, entries_at(block, index), words[18 + chunk] >> 4 * i, 15);
    }
    set_odd_scale(to, 0, scale_in_rest(block), bits_of(words + 26, 4 * chunk, 4), 15);
}

// IQ1's codebook is in eighths. Its "sign" says whether eight weights are moved down by one of them, or up.

DECODER(IQ1_S, .weights = 256, .size = 50, .group = 32, .largest = 18) {
    const ints *words = block->words;
    ints lowered = -bits_of(words + 8, 16 * chunk + 15, 1);
    UNROLLED(i, 4) {
        ints index = bits_of(words + chunk, 8 * i, 8) | bits_of(words + 8, 16 * chunk + 3 * i, 3) << 8;
        set_eight(block, index, lowered, 9, to->quads + 2 * i);
    }
    set_odd_scale(to, 0, scale_in_rest(block) * 0.125f, bits_of(words + 8, 16 * chunk + 12, 3), 9);
}

DECODER(IQ1_M, .weights = 256, .size = 56, .group = 16, .largest = 18) {
    const ints *words = block->words, *scales = words + 12;
    UNROLLED(i, 4) {
        int eight = 4 * chunk + i;
        ints index = bits_of(words, 8 * eight, 8) | bits_of(words + 8, 4 * eight, 3) << 8;
        set_eight(block, index, -bits_of(words + 8, 4 * eight + 3, 1), 9, to->quads + 2 * i);
    }
    ints of_block = {0};  // it lies in the top nibbles of four 16-bit words
    UNROLLED(i, 4) of_block |= bits_of(scales, 16 * i + 12, 4) << 4 * i;
    UNROLLED(half, 2) {
        int group = 2 * chunk + half;
        set_odd_scale(to, half, from_low_halves(of_block) * 0.125f, bits_of(scales, group / 4 * 16 + group % 4 * 3, 3), 9);
    }
}
