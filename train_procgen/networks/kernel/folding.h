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

// Defines a function from a frame, 0 to 255, to an image of 0 to 1. `s` is the folded shape, without
// the padding, which is never written.
#define DEFINE_FOLD(name, type)                                                       \
  INLINE void name(Shape s, int fold, const type *frame, float *image) {              \
    const int run = s.channels / fold; /* the channels that one row of a square gives */ \
    for (int y = 0; y < s.height; y++)                                                \
      for (int x = 0; x < s.width; x++) {                                             \
        const type *from = frame + ((long)y * fold * s.width + x) * run;              \
        float *to = image + pixel_at(s, y, x);                                        \
        UNROLL for (int c = 0; c < s.channels; c++)                                   \
          to[c / BLOCK * block_size(s) + c % BLOCK] =                                 \
              from[c / run * s.width * run + c % run] * (1 / 255.f);                  \
      }                                                                               \
  }
DEFINE_FOLD(fold_any_bytes, uint8_t)
DEFINE_FOLD(fold_floats, float)
#undef DEFINE_FOLD

// The usual frames get code of their own, in which the compiler knows every channel's place.
static void fold_bytes(Shape s, int fold, const uint8_t *frame, float *image) {
  if (fold == 2 && s.channels == 12)
    fold_any_bytes(with_channels(s, 12), 2, frame, image);
  else if (fold == 2 && s.channels == 24)
    fold_any_bytes(with_channels(s, 24), 2, frame, image);
  else
    fold_any_bytes(s, fold, frame, image);
}
