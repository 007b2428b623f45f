// The vector type that everything is written in. The compiler's flags decide its width.
#pragma once
#include <stdint.h>

#if defined(__AVX512F__)
enum { LANES = 16, REGISTERS = 32 };
#elif defined(__AVX2__)
enum { LANES = 8, REGISTERS = 16 };
#else
enum { LANES = 4, REGISTERS = 16 };
#endif

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4)));  // also a mask
typedef uint32_t uvec __attribute__((vector_size(4 * LANES), aligned(4)));

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

INLINE vec load(const float *p) { return *(const vec *)p; }
INLINE void store(float *p, vec v) { *(vec *)p = v; }

// `x` where the mask is set, and 0 elsewhere.
INLINE vec where(ivec mask, vec x) { return (vec)(mask & (ivec)x); }
INLINE ivec choose(ivec mask, ivec yes, ivec no) { return (mask & yes) | (~mask & no); }
INLINE vec absolute(vec x) { return (vec)((ivec)x & INT32_MAX); }

// A NaN stays a NaN, so that it reaches the check that stops a run.
INLINE vec relu(vec x) { return where(~(x < 0), x); }
