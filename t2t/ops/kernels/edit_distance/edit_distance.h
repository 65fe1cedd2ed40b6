// Levenshtein distance, 64 cells to an instruction (Myers, 1999, in the form of Hyyrö, 2003).
//
// The table has a row for each prefix of a and a column for each prefix of b. Neighbouring cells
// differ by -1, 0 or 1, so a strip of 64 columns is two words of bits.
#pragma once

#include "common/common.h"

namespace t2t {

// How a cell differs from the one above it. At most one of the two is 1.
struct Carry {
  uint8_t plus, minus;
};

struct Strip {
  // Bit j is set where column j is 1 more, or 1 less, than the column on its left.
  uint64_t plus = ~uint64_t{0}, minus = 0;

  // Moves down a row, whose symbol equals b's at the bits of `matches`. The carry comes in for the
  // column on the strip's left, and goes out for its last.
  T2T_SHARED void Advance(uint64_t matches, uint64_t& carry_plus, uint64_t& carry_minus) {
    const uint64_t x = matches | carry_minus;
    const uint64_t as_diagonal = (((x & plus) + plus) ^ plus) | x | minus;
    const uint64_t grew = minus | ~(as_diagonal | plus), shrank = plus & as_diagonal;
    const uint64_t left_grew = grew << 1 | carry_plus, left_shrank = shrank << 1 | carry_minus;
    carry_plus = grew >> 63;
    carry_minus = shrank >> 63;
    plus = left_shrank | ~(as_diagonal | left_grew);
    minus = left_grew & as_diagonal;
  }

  // How much the row rises over the strip's first `columns`, which may be any number.
  T2T_SHARED int Rise(int columns) const {
    const uint64_t mask = columns >= 64 ? ~uint64_t{0} : (uint64_t{1} << Max(columns, 0)) - 1;
#ifdef __CUDA_ARCH__
    return __popcll(plus & mask) - __popcll(minus & mask);
#else
    return __builtin_popcountll(plus & mask) - __builtin_popcountll(minus & mask);
#endif
  }
};

struct PairBatch {
  int batch, a_size, b_size;
  const int64_t *a, *b;  // [B, a_size], [B, b_size]
  const int *a_lengths, *b_lengths;
};

// The scratch has a Carry for each element of a.
void EditDistanceOnCuda(const PairBatch& pairs, Carry* scratch, int32_t* distances, Stream stream);

}  // namespace t2t
