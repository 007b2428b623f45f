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

// A square of TILE x TILE pixels. Height and width are multiples of TILE.
typedef struct {
  int frame, y, x;
} Tile;

INLINE long tile_count(Shape s) { return (long)s.frames * (s.height / TILE) * (s.width / TILE); }

INLINE Tile next_tile(Shape s, Tile t) {
  if (t.x + TILE < s.width) return (Tile){t.frame, t.y, t.x + TILE};
  return t.y + TILE < s.height ? (Tile){t.frame, t.y + TILE, 0} : (Tile){t.frame + 1, 0, 0};
}

// The offset of a tile's first pixel, at one channel.
INLINE long tile_at(Shape s, Tile t, int channel) {
  long block = t.frame * frame_size(s) + channel / BLOCK * block_size(s);
  return block + pixel_at(s, t.y, t.x) + channel % BLOCK;
}
