// The small matrix products that are done at each of Winograd's points. Most of the time goes here.
//
// A matrix is stored in blocks of columns, as [columns / BLOCK][rows][BLOCK]. The steps between
// neighbouring elements are then constants, whatever the number of channels.
#pragma once
#include "images.h"

#ifndef GROUP
#define GROUP 16  // the tiles that are multiplied at once
#endif

// The offset of a column in a matrix of that many rows.
INLINE long column_at(int column, int rows) { return (long)column / BLOCK * rows * BLOCK + column % BLOCK; }

// sums[r][v] += a[r * row_step + d * depth_step] * b[d][v], over `depth` values of d.
// The caller's constant `rows` and `vectors` let all the sums stay in registers.
INLINE void accumulate(vec sums[][2], int rows, int vectors, const float *a, int row_step,
                       int depth_step, const float *b, long vector_step, int depth) {
#pragma GCC unroll 2
  for (int d = 0; d < depth; d++)
    UNROLL for (int r = 0; r < rows; r++)
      UNROLL for (int v = 0; v < vectors; v++)
        sums[r][v] += a[r * row_step + d * depth_step] * load(b + v * vector_step + d * BLOCK);
}

#define EACH_SUM UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++)

INLINE void multiply_columns(int vectors, int k, const float *x, int tiles, int inputs,
                             const float *weights, float *y) {
  const int rows = REGISTERS / 2 / vectors;
  const long step = column_at(LANES, inputs);
  for (int first = 0; first < tiles; first += rows) {
    vec sums[REGISTERS / 2][2];
    EACH_SUM sums[r][v] = (vec){0};
    for (int c = 0; c < inputs; c += BLOCK)
      accumulate(sums, rows, vectors, x + c * GROUP + first * BLOCK, BLOCK, 1,
                 weights + column_at(k, inputs) + c * BLOCK, step, BLOCK);
    EACH_SUM store(y + column_at(k + v * LANES, GROUP) + (first + r) * BLOCK, sums[r][v]);
  }
}

// y[tile][output] = x[tile][input] weights[input][output]. x and y have room for GROUP rows.
static void multiply(const float *x, int tiles, int inputs, const float *weights, int outputs, float *y) {
  int k = 0;
  for (; k + 2 * LANES <= outputs; k += 2 * LANES) multiply_columns(2, k, x, tiles, inputs, weights, y);
  if (k < outputs) multiply_columns(1, k, x, tiles, inputs, weights, y);
}

INLINE void correlate_columns(int vectors, int k, const float *x, int tiles, int inputs,
                              const float *dy, float *total) {
  const int rows = REGISTERS / 2 / vectors;
  const long step = column_at(LANES, inputs);
  for (int c = 0; c < inputs; c += rows) {
    float *corner = total + column_at(k, inputs) + c * BLOCK;
    vec sums[REGISTERS / 2][2];
    EACH_SUM sums[r][v] = load(corner + v * step + r * BLOCK);
    accumulate(sums, rows, vectors, x + column_at(c, GROUP), 1, BLOCK, dy + column_at(k, GROUP),
               column_at(LANES, GROUP), tiles);
    EACH_SUM store(corner + v * step + r * BLOCK, sums[r][v]);
  }
}

// total[input][output] += the sum over the tiles of x[tile][input] dy[tile][output].
static void correlate(const float *x, int tiles, int inputs, const float *dy, int outputs, float *total) {
  int k = 0;
  for (; k + 2 * LANES <= outputs; k += 2 * LANES) correlate_columns(2, k, x, tiles, inputs, dy, total);
  if (k < outputs) correlate_columns(1, k, x, tiles, inputs, dy, total);
}

#undef EACH_SUM
