/* One core's peak rate in GFLOP/s: twelve independent chains of multiply-adds, in registers. */
#include <stdio.h>
#include <time.h>

#if defined(__AVX512F__)
#define OP(n) "vfmadd231ps %%zmm14, %%zmm15, %%zmm" #n ";"
#define FLOPS 32
#else
#define OP(n) "vfmadd231ps %%ymm14, %%ymm15, %%ymm" #n ";"
#define FLOPS 16
#endif

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

int main(void) {
    const long rounds = 1000000000;
    double start = now();
    __asm__ volatile("vzeroall" :::);
    for (long i = 0; i < rounds; i++)
        __asm__ volatile(OP(0) OP(1) OP(2) OP(3) OP(4) OP(5) OP(6) OP(7) OP(8) OP(9) OP(10) OP(11) :::);
    double seconds = now() - start;
    printf("%f\n", rounds * 12.0 * FLOPS / seconds / 1e9);
    return 0;
}
