// The first convolution, computed directly: its input has too few channels for Winograd to pay.
//
// It works on one frame, held as planes of [channel][height + 2][width + 2] with a border of zeros.
// No gradient with respect to the frame is computed.
#pragma once
#include "images.h"

enum { RUN = 8 };  // neighbouring pixels that are computed at once; it divides the width

INLINE long planes_of_frame_size(Shape s) {
  return (long)s.channels * (s.height + 2) * (s.width + 2);
}

// The offset, in the planes, of the top left corner of the 3x3 window around a pixel.
INLINE long window_at(Shape s, int channel, int y, int x) {
  return ((long)channel * (s.height + 2) + y) * (s.width + 2) + x;
}

// Defines a function from a frame of [height][width][channel], 0 to 255, to planes of 0 to 1.
#define DEFINE_TO_PLANES(name, type)                                        \
  static void name(Shape s, const type *frame, float *planes) {             \
    for (int y = 0; y < s.height; y++)                                      \
      for (int c = 0; c < s.channels; c++) {                                \
        const type *from = frame + (long)y * s.width * s.channels + c;      \
        float *to = planes + window_at(s, c, y + 1, 1);                     \
        for (int x = 0; x < s.width; x++) to[x] = from[x * s.channels] * (1 / 255.f); \
      }                                                                     \
  }
DEFINE_TO_PLANES(bytes_to_planes, uint8_t)
DEFINE_TO_PLANES(floats_to_planes, float)
#undef DEFINE_TO_PLANES

// `s` is the shape of the input. The kernel is [3][3][inputs][outputs].
static void convolve_first(Shape s, const float *planes, const float *kernel, const float *bias,
                           int outputs, float *image) {
  const Shape out = with_channels(s, outputs);
  const long tap = (long)s.channels * outputs;
  for (int k = 0; k < outputs; k += LANES)
    for (int y = 0; y < s.height; y++)
      for (int x = 0; x < s.width; x += RUN) {
        vec sums[RUN];
        UNROLL for (int n = 0; n < RUN; n++) sums[n] = load(bias + k);
        for (int c = 0; c < s.channels; c++)
          for (int i = 0; i < 3; i++) {
            const float *pixels = planes + window_at(s, c, y + i, x);
            const float *weights = kernel + 3 * i * tap + c * outputs + k;
            UNROLL for (int j = 0; j < 3; j++)
              UNROLL for (int n = 0; n < RUN; n++)
                sums[n] += pixels[n + j] * load(weights + j * tap);
          }
        float *to = image + tile_at(out, (Tile){0, y, x}, k);
        UNROLL for (int n = 0; n < RUN; n++) store(to + n * BLOCK, sums[n]);
      }
}

// Adds one frame's share to the gradients of the kernel and the bias.
static void convolve_first_backward(Shape s, const float *planes, const float *dy, int outputs,
                                    float *kernel_gradient, float *bias_gradient) {
  const Shape out = with_channels(s, outputs);
  for (int k = 0; k < outputs; k += LANES)
    for (int c = 0; c < s.channels; c++) {
      vec sums[9] = {0}, total = {0};
      for (int y = 0; y < s.height; y++) {
        const float *from = dy + tile_at(out, (Tile){0, y, 0}, k);
        const float *pixels = planes + window_at(s, c, y, 0);
#pragma GCC unroll 4
        for (int x = 0; x < s.width; x++) {
          const vec d = load(from + x * BLOCK);
          total += d;
          UNROLL for (int n = 0; n < 9; n++)
            sums[n] += pixels[n / 3 * (s.width + 2L) + x + n % 3] * d;
        }
      }
      UNROLL for (int n = 0; n < 9; n++) {
        float *to = kernel_gradient + ((long)n * s.channels + c) * outputs + k;
        store(to, load(to) + sums[n]);
      }
      if (c == 0) store(bias_gradient + k, load(bias_gradient + k) + total);
    }
}
