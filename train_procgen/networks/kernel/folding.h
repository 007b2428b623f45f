// Space-to-depth: each square of `fold` x `fold` pixels of a frame becomes one pixel of an image.
//
// Its channels are in TensorFlow's order: by row, then by column, then by the frame's channel.
// They are padded with zeros to a multiple of BLOCK, so that Winograd's convolution can take them.
#pragma once
#include <string.h>

#include "images.h"

INLINE int padded(int channels) { return (channels + BLOCK - 1) / BLOCK * BLOCK; }

// Copies the first `inputs` input channels of a kernel to one that has room for more or fewer.
static void copy_kernel(const float *from, int from_inputs, float *to, int to_inputs, int outputs) {
  const int inputs = from_inputs < to_inputs ? from_inputs : to_inputs;
  memset(to, 0, sizeof(float) * 9 * to_inputs * outputs);
  for (long tap = 0; tap < 9; tap++)
    memcpy(to + tap * to_inputs * outputs, from + tap * from_inputs * outputs,
           sizeof(float) * inputs * outputs);
}

// Folds `fold` rows of a frame, which lie one after another in `rows`, into row `y` of an image.
// `s` is the folded shape, without the padding. It reads up to BLOCK floats past the last row.
INLINE void fold_rows(Shape s, int fold, const float *rows, int y, float *image) {
  const int run = s.channels / fold;  // the channels that one row of a square gives
  for (int c = 0; c < padded(s.channels); c += LANES) {
    ivec channels;
    UNROLL for (int lane = 0; lane < LANES; lane++) channels[lane] = c + lane;
    float *to = image + tile_at(s, (Tile){0, y, 0}, c);
    for (int x = 0; x < s.width; x++) store(to + x * BLOCK, (vec){0});
    for (int row = c / run; row < fold && row * run < c + LANES; row++) {
      const ivec is_from_row = (channels >= row * run) & (channels < (row + 1) * run);
      const float *from = rows + (long)row * s.width * run + c - row * run;
      for (int x = 0; x < s.width; x++)
        store(to + x * BLOCK, load(to + x * BLOCK) + where(is_from_row, load(from + x * run)));
    }
  }
}

// Defines a function from a frame, 0 to 255, to an image of 0 to 1. `rows` is scratch space.
#define DEFINE_FOLD(name, type)                                                        \
  static void name(Shape s, int fold, const type *frame, float *rows, float *image) { \
    const long size = (long)s.width * s.channels;                                      \
    for (int y = 0; y < s.height; y++, frame += size) {                                \
      for (long n = 0; n < size; n++) rows[n] = frame[n] * (1 / 255.f);                \
      fold_rows(s, fold, rows, y, image);                                              \
    }                                                                                  \
  }
DEFINE_FOLD(fold_bytes, uint8_t)
DEFINE_FOLD(fold_floats, float)
#undef DEFINE_FOLD
