/* Vectors, integer helpers and scratch memory, for every kernel. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 36")

/* Floats in a vector. Tests set it by hand to run another machine's geometry. */
#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#define CACHE_LINE 64
#define LINE_FLOATS 16

typedef int64_t Index;
typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef float UnalignedVec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef double WideVec __attribute__((vector_size(8 * LANES), aligned(8)));
typedef int32_t IntVec __attribute__((vector_size(4 * LANES)));
typedef uint32_t WordVec __attribute__((vector_size(4 * LANES)));

INLINE Index lesser(Index a, Index b) { return a < b ? a : b; }
INLINE Index greater(Index a, Index b) { return a > b ? a : b; }
INLINE Index clamp(Index x, Index low, Index high) { return greater(low, lesser(x, high)); }
INLINE Index ceilDiv(Index a, Index b) { return (a + b - 1) / b; }
INLINE Index roundUp(Index a, Index unit) { return ceilDiv(a, unit) * unit; }

/* Where part `part` of `parts` nearly equal parts of `total` begins. */
INLINE Index partStart(Index total, Index part, Index parts) { return total * part / parts; }

/* The size of the fewest equal blocks, of about `most` at the most, that cover `total`. */
INLINE Index evenBlock(Index total, Index most, Index unit)
{
    return roundUp(ceilDiv(total, ceilDiv(total, most)), unit);
}

/* An odd number of cache lines, so that successive rows fall in different cache sets. */
INLINE Index staggered(Index floats) { return (ceilDiv(floats, LINE_FLOATS) | 1) * LINE_FLOATS; }

/* The step between the threads' own arrays of this size. Prefetching past the end of one must not reach the next. */
INLINE Index apart(Index floats) { return staggered(floats + 8192); }

INLINE Vec splat(float x) { return x - (Vec){0}; }
INLINE IntVec splatInt(int32_t x) { return x + (IntVec){0}; }
INLINE IntVec chooseInt(IntVec mask, IntVec yes, IntVec no) { return (mask & yes) | (~mask & no); }
INLINE Vec choose(IntVec mask, Vec yes, Vec no) { return (Vec)chooseInt(mask, (IntVec)yes, (IntVec)no); }
INLINE Vec keepWhere(IntVec mask, Vec x) { return (Vec)(mask & (IntVec)x); }

#if (LANES == 16 && defined(__AVX512F__)) || (LANES == 8 && defined(__AVX__))
#define HAS_AVX_VECTORS
#endif

/* For a sum in an unrolled loop. Else clang gathers the loads of several steps, and pushes the sums out to the stack. */
INLINE Vec inRegister(Vec x)
{
#if defined(__clang__) && defined(HAS_AVX_VECTORS)
    __asm__ volatile("" : "+v"(x));
#endif
    return x;
}

/* For a factor of several multiply-adds. Else gcc has each of them load it again. */
INLINE Vec loadedOnce(Vec x)
{
#ifdef HAS_AVX_VECTORS
    __asm__("" : "+v"(x));
#endif
    return x;
}

/* NaN passes through, so that a diverged net shows. */
INLINE Vec rectify(Vec x) { return keepWhere(~(x < 0.0f), x); }

/* Whether x displaces the maximum so far: the first of equals stays, and NaN beats any number. */
INLINE IntVec beats(Vec x, Vec best) { return ~(x <= best) & (best == best); }

INLINE IntVec laneNumbers(void)
{
    IntVec numbers;
    UNROLL for (int lane = 0; lane < LANES; lane++)
        numbers[lane] = lane;
    return numbers;
}

INLINE IntVec firstLanes(Index count) { return laneNumbers() < (int32_t)count; }

/* Masked moves, by their builtins since <immintrin.h> doubles the time to compile. The sanitizer cannot see them. */
#if LANES == 16 && defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
INLINE Vec loadPart(const float *from, Index count)
{
    return __builtin_ia32_loadups512_mask(from, (Vec){0}, (1 << count) - 1);
}
INLINE void storePart(float *to, Vec x, Index count) { __builtin_ia32_storeups512_mask(to, x, (1 << count) - 1); }
#elif LANES == 8 && defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
INLINE Vec loadPart(const float *from, Index count)
{
    return __builtin_ia32_maskloadps256((const Vec *)from, firstLanes(count));
}
INLINE void storePart(float *to, Vec x, Index count) { __builtin_ia32_maskstoreps256((Vec *)to, firstLanes(count), x); }
#else
INLINE Vec loadPart(const float *from, Index count)
{
    Vec x = {0};
    memcpy(&x, from, count * sizeof(float));
    return x;
}

INLINE void storePart(float *to, Vec x, Index count) { memcpy(to, &x, count * sizeof(float)); }
#endif

/* Reads `count` floats if that is less than a vector; the other lanes are zero. */
INLINE Vec load(const float *from, Index count)
{
    return count >= LANES ? *(const UnalignedVec *)from : loadPart(from, count);
}

INLINE void store(float *to, Vec x, Index count)
{
    if (count >= LANES)
        *(UnalignedVec *)to = x;
    else
        storePart(to, x, count);
}

/* A long sum of floats drifts, so short ones are added to LANES doubles. */
INLINE void addToDoubles(double *sums, Vec x) { *(WideVec *)sums += __builtin_convertvector(x, WideVec); }

/* Hints, towards the first- and the second-level cache. They may point anywhere, as they never fault. */
INLINE void *shifted(const void *base, Index floats) { return (void *)((uintptr_t)base + floats * sizeof(float)); }
INLINE void prefetchL1(const void *base, Index floats) { __builtin_prefetch(shifted(base, floats), 0, 3); }
INLINE void prefetchL2(const void *base, Index floats) { __builtin_prefetch(shifted(base, floats), 0, 2); }

/* It also takes the line away from other cores, which the stores would else have to wait for, one after another. */
INLINE void prefetchToWrite(void *base, Index floats) { __builtin_prefetch(shifted(base, floats), 1, 3); }

/* Runs the statement for each vector of [first, end), with `count` lanes from `index`. It is expanded once
 * for whole vectors, where `count` is a constant that folds away, and once for the ragged end. */
#define FOR_VECTORS(index, count, first, end, ...)              \
    do {                                                        \
        Index index = (first);                                  \
        const Index index##End = (end);                         \
        for (; index + LANES <= index##End; index += LANES) {   \
            const Index count = LANES;                          \
            __VA_ARGS__;                                        \
        }                                                       \
        if (index < index##End) {                               \
            const Index count = index##End - index;             \
            __VA_ARGS__;                                        \
        }                                                       \
    } while (0)

/* Zeroes the lanes that `load` of so many floats would. */
INLINE Vec keepFirst(Vec x, Index count) { return count >= LANES ? x : keepWhere(firstLanes(count), x); }

/* A bit for each lane of a comparison's result. */
INLINE uint32_t laneBits(IntVec mask)
{
#if LANES == 16 && defined(__AVX512DQ__)
    return __builtin_ia32_cvtd2mask512(mask);
#elif LANES == 8 && defined(__AVX__)
    return __builtin_ia32_movmskps256((Vec)mask);
#else
    uint32_t bits = 0;
    UNROLL for (int lane = 0; lane < LANES; lane++)
        bits |= mask[lane] & 1 << lane;
    return bits;
#endif
}

INLINE float sumOfLanes(Vec x)
{
    typedef float Quad __attribute__((vector_size(16)));
    Quad quads[LANES / 4];
    memcpy(quads, &x, sizeof x);
    UNROLL for (int i = 1; i < LANES / 4; i++)
        quads[0] += quads[i];
    return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

/* momentum * old + scale * fresh. With momentum == 0 `old` may be NaN, which multiplying would keep. */
INLINE float blend(float old, float fresh, float scale, float momentum)
{
    return momentum == 0.0f ? scale * fresh : momentum * old + scale * fresh;
}

/* Kernels allocate nothing. One that needs scratch memory takes a `workspace` aligned to a cache line
 * and returns its size in bytes; given NULL, it returns that size and does no work. */
typedef struct {
    char *base;
    Index used;
} Arena;

INLINE void *take(Arena *arena, Index bytes)
{
    Index start = arena->used;
    arena->used += roundUp(bytes, CACHE_LINE);
    return arena->base ? arena->base + start : NULL;
}

INLINE float *takeFloats(Arena *arena, Index count) { return take(arena, count * sizeof(float)); }
INLINE double *takeDoubles(Arena *arena, Index count) { return take(arena, count * sizeof(double)); }
INLINE Index *takeIndices(Arena *arena, Index count) { return take(arena, count * sizeof(Index)); }

/* The thread's floating-point mode, and the bits of it that flush denormals to zero. */
#if defined(__x86_64__)
#define FLUSH_DENORMALS 0x8040u
INLINE uint64_t floatMode(void) { return __builtin_ia32_stmxcsr(); }
INLINE void setFloatMode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
#define FLUSH_DENORMALS (1u << 24)
INLINE uint64_t floatMode(void)
{
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
INLINE void setFloatMode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
#define FLUSH_DENORMALS 0u
INLINE uint64_t floatMode(void) { return 0; }
INLINE void setFloatMode(uint64_t mode) { (void)mode; }
#endif
