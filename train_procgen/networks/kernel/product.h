// The small matrix products that are done at each of Winograd's points. Most of the time goes here.
//
// A matrix is stored in blocks of columns, as [columns / BLOCK][rows][BLOCK]. The steps between
// neighbouring elements are then constants, whatever the number of channels.
#pragma once
#include "images.h"

enum { GROUP = BLOCK };  // the tiles that are multiplied at once

// The offset of a column in a matrix of that many rows.
INLINE long column_at(int column, int rows) {
  return (long)column / BLOCK * rows * BLOCK + column % BLOCK;
}

// sums[r][v] += a[r * row_step + d * depth_step] * b[d][v], over `depth` values of d.
// `rows` and `vectors` are constants, so that all the sums stay in registers.
INLINE void accumulate(vec sums[][2], int rows, int vectors, const float *a, int row_step,
                       int depth_step, const float *b, long vector_step, int depth) {
#pragma GCC unroll 4
  for (int d = 0; d < depth; d++)
    UNROLL for (int r = 0; r < rows; r++)
      UNROLL for (int v = 0; v < vectors; v++)
        sums[r][v] += a[r * row_step + d * depth_step] * load(b + v * vector_step + d * BLOCK);
}

// Covers BLOCK rows and all `outputs` columns with calls of part(row, rows, column, vectors, ...).
// Each part is as large as the registers allow. Only the widest vectors can leave one over.
#define FOR_EACH_PART(part, outputs, ...)                                        \
  for (int k = 0; k < outputs; k += 2 * LANES)                                   \
    if (REGISTERS < 32)                                                          \
      part(0, 6, k, 2, __VA_ARGS__), part(6, 5, k, 2, __VA_ARGS__),              \
          part(11, 5, k, 2, __VA_ARGS__);                                        \
    else if (k + 2 * LANES <= outputs)                                           \
      part(0, 8, k, 2, __VA_ARGS__), part(8, 8, k, 2, __VA_ARGS__);              \
    else                                                                         \
      part(0, 16, k, 1, __VA_ARGS__)

#define EACH_SUM UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++)

INLINE void multiply_part(int first, int rows, int k, int vectors, const float *x, int inputs,
                          const float *weights, float *y) {
  vec sums[BLOCK][2];
  EACH_SUM sums[r][v] = (vec){0};
  for (int c = 0; c < inputs; c += BLOCK)
    accumulate(sums, rows, vectors, x + c * GROUP + first * BLOCK, BLOCK, 1,
               weights + column_at(k, inputs) + c * BLOCK, column_at(LANES, inputs), BLOCK);
  y += column_at(k, GROUP) + first * BLOCK;
  EACH_SUM store(y + v * column_at(LANES, GROUP) + r * BLOCK, sums[r][v]);
}

// y[tile][output] = x[tile][input] weights[input][output], for a whole GROUP of tiles. The rows do
// not mix, so those that a short group leaves unused may hold anything.
static void multiply(const float *x, int inputs, const float *weights, int outputs, float *y) {
  FOR_EACH_PART(multiply_part, outputs, x, inputs, weights, y);
}

INLINE void correlate_part(int first, int rows, int k, int vectors, const float *x, int tiles,
                           int inputs, const float *dy, float *total) {
  const long step = column_at(LANES, inputs);
  vec sums[BLOCK][2];
  total += column_at(k, inputs) + first * BLOCK;
  EACH_SUM sums[r][v] = load(total + v * step + r * BLOCK);
  dy += column_at(k, GROUP);
  if (tiles == GROUP)  // the usual case, which the compiler can unroll
    accumulate(sums, rows, vectors, x + first, 1, BLOCK, dy, column_at(LANES, GROUP), GROUP);
  else
    for (int t = 0; t < tiles; t++, x += BLOCK, dy += BLOCK)
      accumulate(sums, rows, vectors, x + first, 1, BLOCK, dy, column_at(LANES, GROUP), 1);
  EACH_SUM store(total + v * step + r * BLOCK, sums[r][v]);
}

// total[input][output] += the sum over the tiles of x[tile][input] dy[tile][output].
static void correlate(const float *x, int tiles, int inputs, const float *dy, int outputs,
                      float *total) {
  for (int c = 0; c < inputs; c += BLOCK)
    FOR_EACH_PART(correlate_part, outputs, x + c * GROUP, tiles, inputs, dy, total + c * BLOCK);
}

#undef EACH_SUM
#undef FOR_EACH_PART
