/* Which of a platform wheel's libraries this processor can run. It is asked of the one that all can. */
#include "common.h"

#if defined(__x86_64__)
#include <cpuid.h>

INLINE bool hasAll(uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; }

/* The registers that the operating system saves when it switches threads. Using any other one faults. */
INLINE uint32_t savedRegisters(void)
{
    uint32_t low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

/* 2 for x86-64-v4, which has AVX-512; 1 for x86-64-v3, which has AVX2; else 0. */
EXPORT int vectorLevel(void)
{
    const uint32_t ymm = 0x06, zmm = 0xe6;
    const uint32_t levelTwo = bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT | bit_CMPXCHG16B;
    unsigned basic = 0, extended = 0, structured = 0, unused;
    __get_cpuid(1, &unused, &unused, &basic, &unused);
    __get_cpuid(0x80000001, &unused, &unused, &extended, &unused);
    __get_cpuid_count(7, 0, &unused, &structured, &unused, &unused);

    if (!hasAll(basic, levelTwo | bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C | bit_MOVBE) || !(extended & bit_LZCNT) ||
        !hasAll(structured, bit_AVX2 | bit_BMI | bit_BMI2) || !hasAll(savedRegisters(), ymm))
        return 0;
    const uint32_t levelFour = bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL;
    return hasAll(structured, levelFour) && hasAll(savedRegisters(), zmm) ? 2 : 1;
}
#else
EXPORT int vectorLevel(void) { return 0; }
#endif
