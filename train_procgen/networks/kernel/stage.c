// One stage of IMPALA, forward and backward: a convolution, a max-pool and two residual blocks,
//
//     x = pool(convolution(input))
//     x = x + convolution(dropout(relu(convolution(relu(x)))))      twice
//
// A few frames at a time go through all five convolutions, so that their activations stay in the
// core's cache. Plain arrays change their layout there too, and not in a pass of their own. The
// caller checks every shape and owns all memory: nothing here allocates.
#include <string.h>

#include "convolution.h"
#include "first_layer.h"
#include "folding.h"
#include "pool.h"
#include "weights.h"

#define EXPORT __attribute__((visibility("default")))

enum { LAYERS = 5 };
enum { CHUNK_TILES = 64 };  // at least this many go through a layer together
// What a stage's input can be. FEATURES are what IMAGES are, but as plain arrays.
enum { IMAGES, BYTE_FRAMES, FLOAT_FRAMES, FEATURES };

// library.py declares the same fields.
typedef struct {
  Shape input_shape;  // of frames, after their folding
  int input_kind, fold, depth;
  const void *input;
  const float *weights;         // each layer's kernel and then its bias, back to back
  const int32_t *dropout_keys;  // or NULL
  const int32_t *dropout_labels[2];
  float *saved;     // what the backward pass reads: `saved_size` floats, at first zero
  int keeps_saved;  // if not, `saved` is only scratch space for one chunk
  float *scratch;   // `scratch_size` floats, at first zero
  int has_plain_output;  // whether the output and its gradient are plain arrays, and not images
} Stage;

// library.py compares this with its own, to notice a build of older sources.
EXPORT const long size_of_stage = sizeof(Stage);

static bool takes_frames(const Stage *stage) {
  return stage->input_kind == BYTE_FRAMES || stage->input_kind == FLOAT_FRAMES;
}

// Whether the first layer is a direct convolution. Folded frames have enough channels for Winograd.
static bool is_direct(const Stage *stage) { return takes_frames(stage) && stage->fold == 1; }

static int inputs_of(const Stage *stage, int layer) {
  return layer ? stage->depth : stage->input_shape.channels;
}

// The offset of a layer's kernel among the weights, and likewise among their gradients.
static long kernel_at(const Stage *stage, int layer) {
  if (!layer) return 0;
  return kernel_at(stage, layer - 1) + (9L * inputs_of(stage, layer - 1) + 1) * stage->depth;
}

static long bias_at(const Stage *stage, int layer) {
  return kernel_at(stage, layer + 1) - stage->depth;
}

// The frames that go through the stage together, and their shapes before and after the pool.
typedef struct {
  int first;
  Shape input, unpooled, pooled;
} Chunk;

static Chunk chunk_of(const Stage *stage, int first, int frames) {
  Shape input = stage->input_shape;
  input.frames = frames;
  if (stage->fold > 1) input.channels = padded(input.channels);
  const Shape unpooled = with_channels(input, stage->depth);
  return (Chunk){first, input, unpooled, halved(unpooled)};
}

static Chunk whole_chunk(const Stage *stage) {
  const long tiles = tile_count(chunk_of(stage, 0, 1).pooled);
  return chunk_of(stage, 0, (CHUNK_TILES + tiles - 1) / tiles);
}

// The chunk from frame `first`. The last may be short, and those after it are empty.
static Chunk chunk_from(const Stage *stage, int first) {
  const int whole = whole_chunk(stage).input.frames, left = stage->input_shape.frames - first;
  return chunk_of(stage, first, left < whole ? left : whole);
}

// Hands out consecutive parts of a buffer. Given NULL, it only counts.
typedef struct {
  float *base;
  long used;
} Arena;

static float *take(Arena *arena, long floats) {
  float *part = arena->base ? arena->base + arena->used : NULL;
  arena->used += (floats + BLOCK - 1) / BLOCK * BLOCK;
  return part;
}

// One chunk's activations: each residual block's input and hidden layer, and the pool's winners.
typedef struct {
  float *x[2], *hidden[2];
  int32_t *winners;
  long size;
} Saved;

static Saved lay_out_saved(const Stage *stage, float *base) {
  const Shape pooled = whole_chunk(stage).pooled;
  Arena arena = {base, 0};
  Saved saved;
  for (int block = 0; block < 2; block++) {
    saved.x[block] = take(&arena, total_size(pooled));
    saved.hidden[block] = take(&arena, total_size(pooled));
  }
  saved.winners = (int32_t *)take(&arena, winners_size(pooled));
  saved.size = arena.used;
  return saved;
}

static Saved saved_of(const Stage *stage, Chunk chunk) {
  const long index = stage->keeps_saved ? chunk.first / whole_chunk(stage).input.frames : 0;
  return lay_out_saved(stage, stage->saved + index * lay_out_saved(stage, NULL).size);
}

// The next chunk's. After the last chunk it points past the end, which is harmless to prefetch.
static Saved saved_after(const Stage *stage, Saved saved) {
  return lay_out_saved(stage, saved.x[0] + (stage->keeps_saved ? saved.size : 0));
}

typedef struct {
  float *transformed[LAYERS], *mirrored[LAYERS], *kernel_sums[LAYERS];
  float *transformed_from, *mirrored_from;  // the weights that those were last computed from
  float *planes, *frame, *unpooled, *d_hidden, *kernel;
  float *input, *d_input, *output;  // images that stand in for plain arrays
  long size;
} Scratch;

static Scratch lay_out_scratch(const Stage *stage, float *base) {
  const Chunk chunk = whole_chunk(stage);
  const int depth = stage->depth;
  const int widest = depth > chunk.input.channels ? depth : chunk.input.channels;
  Arena arena = {base, 0};
  Scratch scratch;
  for (int layer = 0; layer < LAYERS; layer++) {
    const long size = transformed_size(layer ? depth : chunk.input.channels, depth);
    scratch.transformed[layer] = take(&arena, size);
    scratch.mirrored[layer] = take(&arena, size);
    scratch.kernel_sums[layer] = take(&arena, size);
  }
  scratch.transformed_from = take(&arena, kernel_at(stage, LAYERS));
  scratch.mirrored_from = take(&arena, kernel_at(stage, LAYERS));
  scratch.planes = take(&arena, planes_size(widest, depth));
  scratch.frame = take(&arena, planes_of_frame_size(chunk.input));
  scratch.unpooled = take(&arena, total_size(chunk.unpooled));
  scratch.d_hidden = take(&arena, total_size(chunk.pooled));
  scratch.kernel = take(&arena, 9L * widest * depth);
  scratch.input = take(&arena, total_size(chunk.input));
  scratch.d_input = take(&arena, total_size(chunk.input));
  scratch.output = take(&arena, total_size(chunk.pooled));
  scratch.size = arena.used;
  return scratch;
}

EXPORT long scratch_size(const Stage *stage) { return lay_out_scratch(stage, NULL).size; }

EXPORT long saved_size(const Stage *stage) {
  const int whole = whole_chunk(stage).input.frames;
  const long chunks = stage->keeps_saved ? (stage->input_shape.frames + whole - 1) / whole : 1;
  return chunks * lay_out_saved(stage, NULL).size;
}

static void load_frame(const Stage *stage, long frame, float *planes) {
  const Shape s = stage->input_shape;
  const long at = frame * s.height * s.width * s.channels;
  if (stage->input_kind == BYTE_FRAMES)
    bytes_to_planes(s, (const uint8_t *)stage->input + at, planes);
  else
    floats_to_planes(s, (const float *)stage->input + at, planes);
}

// The offset of a frame in an array of activations whose frames are shaped as those of `s`.
static long frame_at(Shape s, bool is_plain, long frame) {
  return frame * (is_plain ? (long)s.height * s.width * s.channels : frame_size(s));
}

static const float *load_folded(const Stage *stage, Chunk part, const Scratch *scratch,
                                Upcoming *next) {
  const Shape s = stage->input_shape;
  const long size = frame_at(s, true, 1);
  const long bytes = size * (stage->input_kind == BYTE_FRAMES ? 1 : sizeof(float));
  const uint8_t *frame = (const uint8_t *)stage->input + part.first * bytes;
  for (int n = 0; n < part.input.frames; n++, frame += bytes) {
    float *image = scratch->input + n * frame_size(part.input);
    if (stage->input_kind == BYTE_FRAMES)
      fold_bytes(s, stage->fold, frame, scratch->frame, image);
    else
      fold_floats(s, stage->fold, (const float *)frame, scratch->frame, image);
  }
  *next = (Upcoming){(uintptr_t)frame, (uintptr_t)frame + part.input.frames * bytes};
  return scratch->input;
}

// The input of some frames as images, unless it `is_direct`. `next` is the input after it.
static const float *load_input_images(const Stage *stage, Chunk part, const Scratch *scratch,
                                      Upcoming *next) {
  if (takes_frames(stage)) return load_folded(stage, part, scratch, next);
  const bool is_plain = stage->input_kind == FEATURES;
  const float *input = (const float *)stage->input + frame_at(part.input, is_plain, part.first);
  const long size = frame_at(part.input, is_plain, part.input.frames);
  *next = upcoming(input + size, size);
  if (!is_plain) return input;
  to_images(part.input, input, scratch->input);
  return scratch->input;
}

static const int32_t *keys_of(const Stage *stage, Chunk chunk) {
  return stage->dropout_keys ? stage->dropout_keys + 3L * chunk.first : NULL;
}

// The images before the pool are large, so they go by the fewest frames that fill a group.
static int frames_per_pool(Chunk chunk) {
  const long tiles = tile_count(chunk.unpooled) / chunk.unpooled.frames;
  return (GROUP + tiles - 1) / tiles;
}

static void convolve_and_pool(const Stage *stage, Chunk chunk, Saved saved,
                              const Scratch *scratch) {
  const float *kernel = stage->weights, *bias = stage->weights + bias_at(stage, 0);
  const int step = is_direct(stage) ? 1 : frames_per_pool(chunk);
  for (int done = 0; done < chunk.input.frames; done += step) {
    const int left = chunk.input.frames - done;
    const Chunk part = chunk_of(stage, chunk.first + done, left < step ? left : step);
    if (!is_direct(stage)) {
      Upcoming next;
      const float *input = load_input_images(stage, part, scratch, &next);
      convolve(part.input, input, false, scratch->transformed[0], stage->depth,
               (Epilogue){.bias = bias}, scratch->unpooled, scratch->planes, next);
    } else {
      load_frame(stage, part.first, scratch->frame);
      convolve_first(part.input, scratch->frame, kernel, bias, stage->depth, scratch->unpooled);
    }
    const long winners = winners_size(chunk_of(stage, 0, done).pooled);
    pool(part.unpooled, scratch->unpooled, saved.x[0] + done * frame_size(part.pooled),
         saved.winners + winners);
  }
}

// Whether the weights differ from `copy`, which then gets them. Acting uses the same weights for
// a whole rollout, and all micro-batches of a gradient share theirs.
static bool have_changed(const Stage *stage, float *copy) {
  const size_t bytes = kernel_at(stage, LAYERS) * sizeof(float);
  if (!memcmp(copy, stage->weights, bytes)) return false;
  memcpy(copy, stage->weights, bytes);
  return true;
}

static void transform_weights(const Stage *stage, const Scratch *scratch) {
  const int depth = stage->depth, inputs = whole_chunk(stage).input.channels;
  if (!is_direct(stage)) {
    copy_kernel(stage->weights, inputs_of(stage, 0), scratch->kernel, inputs, depth);
    transform_kernel(scratch->kernel, inputs, depth, scratch->transformed[0]);
  }
  for (int layer = 1; layer < LAYERS; layer++)
    transform_kernel(stage->weights + kernel_at(stage, layer), depth, depth,
                     scratch->transformed[layer]);
}

// `output` has the pooled shape.
EXPORT void stage_forward(const Stage *stage, float *output) {
  const Scratch scratch = lay_out_scratch(stage, stage->scratch);
  const float *weights = stage->weights;
  const int depth = stage->depth;
  if (have_changed(stage, scratch.transformed_from)) transform_weights(stage, &scratch);

  for (Chunk chunk = chunk_from(stage, 0); chunk.input.frames;
       chunk = chunk_from(stage, chunk.first + chunk.input.frames)) {
    const Saved saved = saved_of(stage, chunk);
    const long size = total_size(chunk.pooled);
    float *result = output + frame_at(chunk.pooled, stage->has_plain_output, chunk.first);
    float *images = stage->has_plain_output ? scratch.output : result;
    convolve_and_pool(stage, chunk, saved, &scratch);
    for (int block = 0; block < 2; block++) {
      const int layer = 1 + 2 * block;
      float *x = saved.x[block], *hidden = saved.hidden[block];
      float *y = block ? images : saved.x[1];
      const Dropout dropout = {keys_of(stage, chunk), stage->dropout_labels[block]};
      convolve(chunk.pooled, x, true, scratch.transformed[layer], depth,
               (Epilogue){.bias = weights + bias_at(stage, layer), .dropout = dropout}, hidden,
               scratch.planes, upcoming(block ? result : y, size));
      convolve(chunk.pooled, hidden, true, scratch.transformed[layer + 1], depth,
               (Epilogue){.bias = weights + bias_at(stage, layer + 1), .residual = x}, y,
               scratch.planes,
               upcoming(block ? saved_after(stage, saved).x[0] : saved.hidden[1],
                        (block + 1) * size));
    }
    if (stage->has_plain_output) to_plain(chunk.pooled, images, result);
  }
}

static void convolve_and_pool_backward(const Stage *stage, Chunk chunk, Saved saved,
                                       const Scratch *scratch, const float *dx, Gradients layer,
                                       float *kernel_gradient, float *d_input) {
  const int step = is_direct(stage) ? 1 : frames_per_pool(chunk);
  for (int done = 0; done < chunk.input.frames; done += step) {
    const int left = chunk.input.frames - done;
    const Chunk part = chunk_of(stage, chunk.first + done, left < step ? left : step);
    const long winners = winners_size(chunk_of(stage, 0, done).pooled);
    pool_backward(part.unpooled, dx + done * frame_size(part.pooled), saved.winners + winners,
                  scratch->unpooled);
    if (!is_direct(stage)) {
      const bool is_plain = stage->input_kind == FEATURES;
      float *result = d_input ? d_input + frame_at(part.input, is_plain, part.first) : NULL;
      Upcoming next;
      const float *input = load_input_images(stage, part, scratch, &next);
      convolve_backward(part.input, input, false, scratch->unpooled, stage->depth, layer,
                        (Epilogue){0}, is_plain ? scratch->d_input : result, scratch->planes, next);
      if (is_plain) to_plain(part.input, scratch->d_input, result);
    } else {
      load_frame(stage, part.first, scratch->frame);
      convolve_first_backward(part.input, scratch->frame, scratch->unpooled, stage->depth,
                              kernel_gradient, layer.bias_gradient);
    }
  }
}

// Follows a forward pass that kept `saved`. It overwrites `d_output` if that is images, and fills
// `gradients`, which is laid out as the weights are. Unless the input is frames, it also fills
// `d_input`, which is laid out as the input is.
EXPORT void stage_backward(const Stage *stage, float *d_output, float *gradients, float *d_input) {
  const Scratch scratch = lay_out_scratch(stage, stage->scratch);
  const int depth = stage->depth, first_inputs = whole_chunk(stage).input.channels;
  const bool are_new = have_changed(stage, scratch.mirrored_from);
  Gradients layers[LAYERS];
  memset(gradients, 0, kernel_at(stage, LAYERS) * sizeof(float));
  for (int layer = 0; layer < LAYERS; layer++) {
    const int inputs = layer ? depth : first_inputs;
    layers[layer] = (Gradients){scratch.mirrored[layer], scratch.kernel_sums[layer],
                                gradients + bias_at(stage, layer)};
    if (are_new && (layer || !takes_frames(stage)))
      transform_mirrored(stage->weights + kernel_at(stage, layer), inputs, depth, scratch.kernel,
                         scratch.mirrored[layer]);
    memset(scratch.kernel_sums[layer], 0, transformed_size(inputs, depth) * sizeof(float));
  }

  for (Chunk chunk = chunk_from(stage, 0); chunk.input.frames;
       chunk = chunk_from(stage, chunk.first + chunk.input.frames)) {
    const Saved saved = saved_of(stage, chunk);
    const long size = total_size(chunk.pooled);
    float *given = d_output + frame_at(chunk.pooled, stage->has_plain_output, chunk.first);
    float *dx = stage->has_plain_output ? scratch.output : given;
    if (stage->has_plain_output) to_images(chunk.pooled, given, dx);
    for (int block = 1; block >= 0; block--) {
      const int layer = 1 + 2 * block;
      const float *x = saved.x[block], *hidden = saved.hidden[block];
      const float *next = block ? saved.hidden[0] : saved_after(stage, saved).hidden[1];
      // What dropout dropped is zero in `hidden`, so the ReLU's gate is the mask too.
      convolve_backward(chunk.pooled, hidden, true, dx, depth, layers[layer + 1],
                        (Epilogue){.dropout = {keys_of(stage, chunk), NULL}, .gate = hidden},
                        scratch.d_hidden, scratch.planes, upcoming(x, size));
      convolve_backward(chunk.pooled, x, true, scratch.d_hidden, depth, layers[layer],
                        (Epilogue){.gate = x, .residual = dx}, dx, scratch.planes,
                        upcoming(next, size));
    }
    convolve_and_pool_backward(stage, chunk, saved, &scratch, dx, layers[0], gradients, d_input);
  }

  if (!is_direct(stage)) {
    untransform_gradient(scratch.kernel_sums[0], first_inputs, depth, scratch.kernel);
    copy_kernel(scratch.kernel, first_inputs, gradients, inputs_of(stage, 0), depth);
  }
  for (int layer = 1; layer < LAYERS; layer++)
    untransform_gradient(scratch.kernel_sums[layer], depth, depth,
                         gradients + kernel_at(stage, layer));
}
