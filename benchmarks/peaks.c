/* The machine's peak arithmetic: independent multiply-adds that never leave the registers. */

#if defined(__AVX512F__)
enum { LANES = 16, CHAINS = 24 };
#elif defined(__AVX__)
enum { LANES = 8, CHAINS = 12 };
#elif defined(__aarch64__)
enum { LANES = 4, CHAINS = 24 };
#else
enum { LANES = 4, CHAINS = 12 };
#endif

typedef float Vector __attribute__((vector_size(4 * LANES)));

/* Returns the number of operations done. */
__attribute__((visibility("default"))) long multiplyAdd(long rounds)
{
    /* Volatile, so that the compiler can neither foresee the results nor drop them. */
    volatile Vector unknown = (Vector){0} + 0.5f;
    Vector half = unknown, chains[CHAINS];
    for (int c = 0; c < CHAINS; c++)
        chains[c] = unknown;

    for (long r = 0; r < rounds; r++)
#pragma GCC unroll 24
        for (int c = 0; c < CHAINS; c++)
            chains[c] = chains[c] * half + half;

    for (int c = 0; c < CHAINS; c++)
        unknown = chains[c];
    return 2 * LANES * CHAINS * rounds;
}
