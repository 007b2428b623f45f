// The transforms of Winograd's F(4x4, 3x3): see Lavin and Gray, arXiv 1509.09308.
//
// A 4x4 tile of output is  A' [(G kernel G') * (B' patch B)] A,  where the patch is the tile of
// input with its border. That takes 36 multiplications where 144 are usual. Each transform below
// is one-dimensional, and is applied to the rows and then to the columns. A vector holds channels.
#pragma once
#include "vector.h"

enum { PATCH = 6, POINTS = PATCH * PATCH };

// The polynomials are evaluated at 0, ±P, ±Q and infinity. These round less than ±1 and ±2.
#define P 0.625f
#define Q 1.5f

// B': from six pixels to the six points.
INLINE void patch_to_points(const vec d[PATCH], vec t[PATCH]) {
  vec even_p = d[4] - Q * Q * d[2], odd_p = d[3] - Q * Q * d[1];
  vec even_q = d[4] - P * P * d[2], odd_q = d[3] - P * P * d[1];
  t[0] = d[4] + P * P * Q * Q * d[0] - (P * P + Q * Q) * d[2];
  t[1] = even_p + P * odd_p, t[2] = even_p - P * odd_p;
  t[3] = even_q + Q * odd_q, t[4] = even_q - Q * odd_q;
  t[5] = d[5] + P * P * Q * Q * d[1] - (P * P + Q * Q) * d[3];
}

// A': from the six points to four pixels.
INLINE void points_to_tile(const vec m[PATCH], vec y[4]) {
  vec even_p = m[1] + m[2], odd_p = m[1] - m[2], even_q = m[3] + m[4], odd_q = m[3] - m[4];
  y[0] = m[0] + even_p + even_q;
  y[1] = P * odd_p + Q * odd_q;
  y[2] = P * P * even_p + Q * Q * even_q;
  y[3] = m[5] + P * P * P * odd_p + Q * Q * Q * odd_q;
}

// A: from four pixels to the six points. The kernel's gradient needs it.
INLINE void tile_to_points(const vec x[4], vec t[PATCH]) {
  vec even_p = x[0] + P * P * x[2], odd_p = x[1] + P * P * x[3];
  vec even_q = x[0] + Q * Q * x[2], odd_q = x[1] + Q * Q * x[3];
  t[0] = x[0], t[5] = x[3];
  t[1] = even_p + P * odd_p, t[2] = even_p - P * odd_p;
  t[3] = even_q + Q * odd_q, t[4] = even_q - Q * odd_q;
}

// Lagrange's denominators at 0, ±P and ±Q, inverted.
static const float AT_0 = 1 / (P * P * Q * Q);
static const float AT_P = 1 / (2 * P * P * (P * P - Q * Q));
static const float AT_Q = 1 / (2 * Q * Q * (Q * Q - P * P));

// G: from three weights to the six points.
INLINE void kernel_to_points(const vec g[3], vec t[PATCH]) {
  vec even_p = g[0] + P * P * g[2], even_q = g[0] + Q * Q * g[2];
  t[0] = AT_0 * g[0], t[5] = g[2];
  t[1] = AT_P * (even_p + P * g[1]), t[2] = AT_P * (even_p - P * g[1]);
  t[3] = AT_Q * (even_q + Q * g[1]), t[4] = AT_Q * (even_q - Q * g[1]);
}

// G': from the six points to three weights.
INLINE void points_to_kernel(const vec m[PATCH], vec g[3]) {
  vec even_p = AT_P * (m[1] + m[2]), even_q = AT_Q * (m[3] + m[4]);
  g[0] = AT_0 * m[0] + even_p + even_q;
  g[1] = P * AT_P * (m[1] - m[2]) + Q * AT_Q * (m[3] - m[4]);
  g[2] = m[5] + P * P * even_p + Q * Q * even_q;
}

// G' with every coefficient positive: from the sizes of the points to the sizes of what it adds up.
INLINE void points_to_sizes(const vec m[PATCH], vec g[3]) {
  vec at_p = -AT_P * (m[1] + m[2]), at_q = AT_Q * (m[3] + m[4]);
  g[0] = AT_0 * m[0] + at_p + at_q;
  g[1] = P * at_p + Q * at_q;
  g[2] = m[5] + P * P * at_p + Q * Q * at_q;
}

#undef P
#undef Q

// Applies `transform`, from FROM values to TO, along both axes of a square. `input` is an
// expression for the value at row i and column j. `output` is a statement that takes the `result`
// at row i and column j.
#define TRANSFORM_SQUARE(transform, FROM, TO, input, output) \
  do {                                                       \
    vec rows[FROM][TO], line[FROM], results[TO];             \
    UNROLL for (int i = 0; i < FROM; i++) {                  \
      UNROLL for (int j = 0; j < FROM; j++) line[j] = input; \
      transform(line, rows[i]);                              \
    }                                                        \
    UNROLL for (int j = 0; j < TO; j++) {                    \
      UNROLL for (int i = 0; i < FROM; i++) line[i] = rows[i][j]; \
      transform(line, results);                              \
      UNROLL for (int i = 0; i < TO; i++) {                  \
        vec result = results[i];                             \
        output;                                              \
      }                                                      \
    }                                                        \
  } while (0)
