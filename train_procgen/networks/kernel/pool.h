// The 3x3 max-pool with stride 2. As in TensorFlow, it pads only below and to the right, and of
// equal values it picks the first.
//
// For each result, it records which of the window's nine places won. That takes a byte, and the
// bytes of four neighbouring pixels share a word, as [block][height][width / 4][BLOCK].
#pragma once
#include "images.h"

// The words that the winners of images of the pooled shape take.
INLINE long winners_size(Shape pooled) {
  return (long)pooled.frames * pooled.channels * pooled.height * pooled.width / 4;
}

INLINE long winners_at(Shape pooled, long block, int y, int x) {
  return ((block * pooled.height + y) * (pooled.width / 4) + x / 4) * BLOCK;
}

// `s` is the shape of the input.
static void pool(Shape s, const float *images, float *pooled, int32_t *winners) {
  const Shape out = halved(s);
  for (long block = 0; block < (long)s.frames * s.channels / BLOCK; block++)
    for (int y = 0; y < out.height; y++)
      for (int first = 0; first < out.width; first += 4)
        for (int lane = 0; lane < BLOCK; lane += LANES) {
          ivec packed = {0};
          UNROLL for (int n = 0; n < 4; n++) {
            const int x = first + n;
            const float *window = images + block * block_size(s) + pixel_at(s, 2 * y, 2 * x) + lane;
            // Past the edge, a window sees its last row or column twice, which cannot win again.
            const long rows[3] = {0, row_size(s), (y + 1 < out.height ? 2 : 1) * row_size(s)};
            const long columns[3] = {0, BLOCK, (n < 3 || x + 1 < out.width ? 2 : 1) * BLOCK};
            // A NaN in a convolution's input reaches the first place of some window, and stays.
            vec best = load(window);
            ivec winner = {0};
            UNROLL for (int place = 1; place < 9; place++) {
              const vec value = load(window + rows[place / 3] + columns[place % 3]);
              const ivec wins = value > best;
              best = (vec)choose(wins, (ivec)value, (ivec)best);
              winner = choose(wins, (ivec){0} + place, winner);
            }
            store(pooled + block * block_size(out) + pixel_at(out, y, x) + lane, best);
            packed |= winner << 8 * n;
          }
          *(ivec *)(winners + winners_at(out, block, y, first) + lane) = packed;
        }
}

// One pooled pixel's gradient, and the place in its window that the gradient belongs to.
typedef struct {
  vec gradient;
  ivec winner;
} Window;

INLINE vec share_of(Window window, int place) {
  return where(window.winner == place, window.gradient);
}

// Sends each pooled pixel's gradient to the pixel that won. Each 2x2 square of `dx` lies in its own
// window, and in part in the windows to its left and above.
static void pool_backward(Shape s, const float *dy, const int32_t *winners, float *dx) {
  const Shape out = halved(s);
  for (long block = 0; block < (long)s.frames * s.channels / BLOCK; block++)
    for (int y = 0; y < out.height; y++)
      for (int lane = 0; lane < BLOCK; lane += LANES) {
        const float *from = dy + block * block_size(out) + pixel_at(out, y, 0) + lane;
        float *to = dx + block * block_size(s) + pixel_at(s, 2 * y, 0) + lane;
        Window left = {{0}, {0}}, above_left = left;
        for (int first = 0; first < out.width; first += 4) {
          // Above the first row, the gradient is the border's zero, so any winners will do.
          const ivec packed = *(const ivec *)(winners + winners_at(out, block, y, first) + lane);
          const ivec packed_above =
              *(const ivec *)(winners + winners_at(out, block, y ? y - 1 : 0, first) + lane);
          UNROLL for (int n = 0; n < 4; n++, from += BLOCK, to += 2 * BLOCK) {
            const Window own = {load(from), packed >> 8 * n & 255};
            const Window above = {load(from - row_size(out)), packed_above >> 8 * n & 255};
            store(to, share_of(own, 0) + share_of(left, 2) + share_of(above, 6) +
                          share_of(above_left, 8));
            store(to + BLOCK, share_of(own, 1) + share_of(above, 7));
            store(to + row_size(s), share_of(own, 3) + share_of(left, 5));
            store(to + row_size(s) + BLOCK, share_of(own, 4));
            left = own, above_left = above;
          }
        }
      }
}
