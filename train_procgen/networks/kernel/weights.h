// Moves a convolution's 3x3 kernel, and its gradient, to and from Winograd's points.
//
// A kernel is [3][3][inputs][outputs], as in TensorFlow. Transformed, it is one matrix of
// [inputs][outputs] for each point.
#pragma once
#include <float.h>

#include "product.h"
#include "winograd.h"

INLINE long transformed_size(int inputs, int outputs) { return (long)POINTS * inputs * outputs; }

static void transform_kernel(const float *kernel, int inputs, int outputs, float *transformed) {
  const long matrix = (long)inputs * outputs;
  for (int k = 0; k < outputs; k += LANES)
    for (int c = 0; c < inputs; c++) {
      const float *from = kernel + (long)c * outputs + k;
      float *to = transformed + column_at(k, inputs) + c * BLOCK;
      TRANSFORM_SQUARE(kernel_to_points, 3, PATCH, load(from + (i * 3 + j) * matrix),
                       store(to + (i * PATCH + j) * matrix, result));
    }
}

// The input's gradient is a convolution with the kernel mirrored, and its two kinds of channel
// swapped. `scratch` has room for a kernel.
static void transform_mirrored(const float *kernel, int inputs, int outputs, float *scratch,
                               float *transformed) {
  const long matrix = (long)inputs * outputs;
  for (int tap = 0; tap < 9; tap++)
    for (long k = 0; k < outputs; k++)
      for (long c = 0; c < inputs; c++)
        scratch[tap * matrix + k * inputs + c] = kernel[(8 - tap) * matrix + c * outputs + k];
  transform_kernel(scratch, outputs, inputs, transformed);
}

// From the sums that `convolve_backward` has made to the kernel's gradient. They are mirrored too.
//
// Where a channel is seldom active, some weights' gradients are exactly 0, but their sums cancel
// only to within rounding. Adam with a small epsilon would turn that remainder into a full step, so
// a result that is smaller than its own rounding error becomes 0.
static void untransform_gradient(const float *sums, int inputs, int outputs, float *gradient) {
  const long matrix = (long)inputs * outputs;
  for (int k = 0; k < outputs; k += LANES)
    for (int c = 0; c < inputs; c++) {
      const float *from = sums + column_at(k, inputs) + c * BLOCK;
      float *to = gradient + (long)c * outputs + k;
      vec rounding[3][3];
      TRANSFORM_SQUARE(points_to_sizes, PATCH, 3,
                       2 * FLT_EPSILON * absolute(load(from + (i * PATCH + j) * matrix)),
                       rounding[i][j] = result);
      TRANSFORM_SQUARE(points_to_kernel, PATCH, 3, load(from + (i * PATCH + j) * matrix),
                       store(to + (8 - i * 3 - j) * matrix,
                             where(~(absolute(result) < rounding[i][j]), result)));
    }
}
