// Runs kernels/scatter.cu on the host, one thread after another.
//
// A barrier is emulated by replay. In pass n, each thread starts from the top and is stopped at
// barrier n; what it did before is loads and stores that give the same result again. So a
// missing barrier lets thread 0 read a tile that the others have not yet filled.

#include <csetjmp>

struct Index { unsigned x; };
static thread_local Index threadIdx, blockIdx;
static thread_local std::jmp_buf stopped;
static thread_local unsigned barriers_left, casts;

#define CASTS casts
#define SCATTER scatter
#define __global__
#define __device__
#define __shared__ static thread_local
#define __launch_bounds__(threads, blocks)
#define __cvta_global_to_generic(address) ((void*)(address))
#define __clzll __builtin_clzll

static void __syncthreads() {
    if (barriers_left-- == 0) std::longjmp(stopped, 1);
}

#include "scatter.cu"

static bool runs_to_its_end(const Copy* table, u64 count, i64* overflow, unsigned pass) {
    barriers_left = pass;
    if (setjmp(stopped)) return false;
    scatter(table, count, overflow);
    return true;
}

extern "C" int launch(
    unsigned built_with, unsigned blocks, unsigned threads, const Copy* table, u64 count, i64* overflow
) {
    casts = built_with;
    if (threads != THREADS) return 1;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        for (unsigned pass = 0, finished = 0; finished < threads; ++pass) {
            for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
                finished += runs_to_its_end(table, count, overflow, pass);
            }
            if (finished % threads) return 2;  // only some of the threads reached a barrier
        }
    }
    return 0;
}
