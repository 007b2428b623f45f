// The layout of activations, and their division into tiles.
#pragma once
#include "vector.h"

enum { BLOCK = 16, TILE = 4 };

// Images are floats as [frame][channels / BLOCK][height + 2][width + 2][BLOCK]. The border of one
// pixel is zero and is never written, so a convolution needs no case for the edges.
typedef struct {
  int frames, height, width, channels;
} Shape;

INLINE long row_size(Shape s) { return (s.width + 2L) * BLOCK; }
INLINE long block_size(Shape s) { return (s.height + 2L) * row_size(s); }
INLINE long frame_size(Shape s) { return s.channels / BLOCK * block_size(s); }
INLINE long total_size(Shape s) { return s.frames * frame_size(s); }

// The offset of a pixel within one block of channels. The border is at -1.
INLINE long pixel_at(Shape s, int y, int x) { return (y + 1) * row_size(s) + (x + 1L) * BLOCK; }

INLINE Shape with_channels(Shape s, int channels) {
  return (Shape){s.frames, s.height, s.width, channels};
}

INLINE Shape halved(Shape s) { return (Shape){s.frames, s.height / 2, s.width / 2, s.channels}; }

// Outside the kernel, activations are plain arrays of [frame][height][width][channel]. This copies
// those to images if `inward`, and otherwise images to those.
INLINE void change_layout(Shape s, const float *from, float *to, int inward) {
  long plain = 0;
  for (int frame = 0; frame < s.frames; frame++)
    for (int y = 0; y < s.height; y++)
      for (int x = 0; x < s.width; x++) {
        long at = frame * frame_size(s) + pixel_at(s, y, x);
        for (int c = 0; c < s.channels; c += BLOCK, at += block_size(s), plain += BLOCK)
          UNROLL for (int lane = 0; lane < BLOCK; lane += LANES)
            store(to + (inward ? at : plain) + lane, load(from + (inward ? plain : at) + lane));
      }
}

static void to_images(Shape s, const float *plain, float *images) {
  change_layout(s, plain, images, 1);
}

static void to_plain(Shape s, const float *images, float *plain) {
  change_layout(s, images, plain, 0);
}

// A square of TILE x TILE pixels. Height and width are multiples of TILE.
typedef struct {
  int frame, y, x;
} Tile;

INLINE long tile_count(Shape s) { return (long)s.frames * (s.height / TILE) * (s.width / TILE); }

INLINE Tile next_tile(Shape s, Tile t) {
  if (t.x + TILE < s.width) return (Tile){t.frame, t.y, t.x + TILE};
  return t.y + TILE < s.height ? (Tile){t.frame, t.y + TILE, 0} : (Tile){t.frame + 1, 0, 0};
}

INLINE Tile tile_after(Shape s, Tile t, int count) {
  while (count--) t = next_tile(s, t);
  return t;
}

// The offset of a tile's first pixel, at one channel.
INLINE long tile_at(Shape s, Tile t, int channel) {
  long block = t.frame * frame_size(s) + channel / BLOCK * block_size(s);
  return block + pixel_at(s, t.y, t.x) + channel % BLOCK;
}
