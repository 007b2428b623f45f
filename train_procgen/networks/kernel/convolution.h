// One 3x3 convolution and its gradients, with the element-wise steps around it fused in.
//
// A GROUP of tiles at a time is transformed, multiplied and transformed back, so the transformed
// values never leave the core's cache. They are held in planes: one matrix for each point.
#pragma once
#include <stdbool.h>
#include <stddef.h>

#include "product.h"
#include "winograd.h"

// The masks of networks/dropout.py. A frame's key is a multiplier, a salt and a threshold.
typedef struct {
  const int32_t *keys;    // [frame][3], or NULL for no dropout
  const int32_t *labels;  // one for each element, laid out as one frame
} Dropout;

// What is done to each result before it is stored, in this order. NULL skips a step.
typedef struct {
  const float *bias;
  Dropout dropout;        // without labels, it only scales, as the backward pass needs
  const float *gate;      // images; the result is zeroed where they are not positive
  const float *residual;  // images to add, which may be the output itself
} Epilogue;

// Memory that the next convolution will touch. The products leave the memory bus idle, so they
// fetch it into the cache, a few lines at each point.
typedef struct {
  uintptr_t next, end;  // addresses
} Upcoming;

INLINE Upcoming upcoming(const float *images, long floats) {
  return (Upcoming){(uintptr_t)images, (uintptr_t)images + floats * sizeof(float)};
}

INLINE long lines_per_point(Upcoming memory, Shape s) {
  return (memory.end - memory.next) / 64 / (POINTS * ((tile_count(s) + GROUP - 1) / GROUP)) + 1;
}

INLINE void prefetch(Upcoming *memory, long lines) {
  for (; lines > 0 && memory->next < memory->end; lines--, memory->next += 64)
    __builtin_prefetch((const void *)memory->next, 0, 2);
}

// The extra BLOCK keeps the planes from competing for the same sets of the cache.
INLINE long plane_size(int inputs, int outputs) {
  return (long)GROUP * (inputs > outputs ? inputs : outputs) + BLOCK;
}

// The floats of scratch space that either direction needs.
INLINE long planes_size(int inputs, int outputs) {
  return 2 * POINTS * plane_size(inputs, outputs);
}

// Where the first plane has one tile's value of one channel.
INLINE long slot(int tile, int channel) { return column_at(channel, GROUP) + tile * BLOCK; }

INLINE vec load_input(const float *p, bool rectify) { return rectify ? relu(load(p)) : load(p); }

// Transforms each tile with its border. If `totals` is given, adds each channel's pixels to it.
INLINE void load_patches(Shape s, const float *images, bool rectify, Tile tile, int count,
                         float *planes, long plane, float *totals) {
  const long row = row_size(s);
  for (int t = 0; t < count; t++, tile = next_tile(s, tile))
    for (int c = 0; c < s.channels; c += LANES) {
      const float *from = images + tile_at(s, tile, c);
      float *to = planes + slot(t, c);
      if (totals) {
        vec rows[TILE] = {0};
        UNROLL for (int n = 0; n < TILE * TILE; n++)
          rows[n / TILE] += load(from + n / TILE * row + n % TILE * BLOCK);
        store(totals + c, load(totals + c) + ((rows[0] + rows[1]) + (rows[2] + rows[3])));
      }
      TRANSFORM_SQUARE(patch_to_points, PATCH, PATCH,
                       load_input(from + (i - 1) * row + (j - 1) * BLOCK, rectify),
                       store(to + (i * PATCH + j) * plane, result));
    }
}

// Transforms each tile without its border.
INLINE void load_tiles(Shape s, const float *images, bool rectify, Tile tile, int count,
                       float *planes, long plane) {
  const long row = row_size(s);
  for (int t = 0; t < count; t++, tile = next_tile(s, tile))
    for (int c = 0; c < s.channels; c += LANES) {
      const float *from = images + tile_at(s, tile, c);
      float *to = planes + slot(t, c);
      TRANSFORM_SQUARE(tile_to_points, TILE, PATCH, load_input(from + i * row + j * BLOCK, rectify),
                       store(to + (i * PATCH + j) * plane, result));
    }
}

#define EACH_PIXEL UNROLL for (int i = 0; i < TILE; i++) UNROLL for (int j = 0; j < TILE; j++)

// `labels` points at the tile's own, or is NULL.
INLINE void drop(vec y[TILE][TILE], const int32_t key[3], const int32_t *labels, long row) {
  const float scale = (float)(1 / ((0x1p31 - key[2]) / 0x1p32));
  EACH_PIXEL y[i][j] *= scale;
  if (!labels) return;
  EACH_PIXEL {
    uvec hash =
        (*(const uvec *)(labels + i * row + j * BLOCK) ^ (uint32_t)key[1]) * (uint32_t)key[0];
    y[i][j] = where((ivec)hash >= key[2], y[i][j]);
  }
}

// Transforms the products back, finishes them and stores them.
INLINE void store_tiles(Shape s, float *images, const Epilogue *then, Tile tile, int count,
                        const float *planes, long plane) {
  const long row = row_size(s);
  const Dropout dropout = then->dropout;
  for (int t = 0; t < count; t++, tile = next_tile(s, tile))
    for (int c = 0; c < s.channels; c += LANES) {
      const long at = tile_at(s, tile, c), in_frame = at - tile.frame * frame_size(s);
      const float *from = planes + slot(t, c);
      vec y[TILE][TILE];
      TRANSFORM_SQUARE(points_to_tile, PATCH, TILE, load(from + (i * PATCH + j) * plane),
                       y[i][j] = result);
      if (then->bias) EACH_PIXEL y[i][j] += load(then->bias + c);
      if (dropout.keys)
        drop(y, dropout.keys + 3 * tile.frame, dropout.labels ? dropout.labels + in_frame : NULL,
             row);
      if (then->gate)
        EACH_PIXEL y[i][j] = where(load(then->gate + at + i * row + j * BLOCK) > 0, y[i][j]);
      if (then->residual) EACH_PIXEL y[i][j] += load(then->residual + at + i * row + j * BLOCK);
      EACH_PIXEL store(images + at + i * row + j * BLOCK, y[i][j]);
    }
}

#undef EACH_PIXEL

// y = then(convolution(x)), where `rectify` applies a ReLU to x first. `s` is the shape of x.
// Meanwhile it fetches `ahead` into the cache.
INLINE void convolve(Shape s, const float *x, bool rectify, const float *transformed, int outputs,
                     Epilogue then, float *y, float *scratch, Upcoming ahead) {
  const long plane = plane_size(s.channels, outputs), matrix = (long)s.channels * outputs;
  // Each product overwrites the plane that the one before it read, which is still in the cache.
  float *products = scratch, *patches = scratch + plane;
  const long lines = lines_per_point(ahead, s);
  Tile tile = {0};
  for (long left = tile_count(s); left > 0; left -= GROUP) {
    const int count = left < GROUP ? left : GROUP;
    load_patches(s, x, rectify, tile, count, patches, plane, NULL);
    for (int p = 0; p < POINTS; p++) {
      prefetch(&ahead, lines);
      multiply(patches + p * plane, s.channels, transformed + p * matrix, outputs,
               products + p * plane);
    }
    store_tiles(with_channels(s, outputs), y, &then, tile, count, products, plane);
    tile = tile_after(s, tile, count);
  }
}

// One convolution in the backward pass.
typedef struct {
  const float *mirrored;  // its kernel, from `transform_mirrored`
  float *kernel_sums;     // for `untransform_gradient`
  float *bias_gradient;
} Gradients;

// Adds to the layer's gradients, and stores dx = then(the input's gradient). Both gradients are
// products with the patches of dy, which are therefore transformed only once. `dx` may be NULL.
INLINE void convolve_backward(Shape s, const float *x, bool rectify, const float *dy, int outputs,
                              Gradients layer, Epilogue then, float *dx, float *scratch,
                              Upcoming ahead) {
  const long plane = plane_size(s.channels, outputs), matrix = (long)s.channels * outputs;
  float *patches = scratch, *tiles = scratch + POINTS * plane;
  const long lines = lines_per_point(ahead, s);
  Tile tile = {0};
  for (long left = tile_count(s); left > 0; left -= GROUP) {
    const int count = left < GROUP ? left : GROUP;
    load_patches(with_channels(s, outputs), dy, false, tile, count, patches, plane,
                 layer.bias_gradient);
    load_tiles(s, x, rectify, tile, count, tiles, plane);
    for (int p = 0; p < POINTS; p++) {
      prefetch(&ahead, lines);
      correlate(tiles + p * plane, count, s.channels, patches + p * plane, outputs,
                layer.kernel_sums + p * matrix);
      if (dx)
        multiply(patches + p * plane, outputs, layer.mirrored + p * matrix, s.channels,
                 tiles + p * plane);
    }
    if (dx) store_tiles(s, dx, &then, tile, count, tiles, plane);
    tile = tile_after(s, tile, count);
  }
}
