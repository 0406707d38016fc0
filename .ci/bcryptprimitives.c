/* The one function of this Windows library that wheels written in Rust need. Wine 8.0 lacks it. */
#include <stddef.h>

unsigned char SystemFunction036(void *bytes, unsigned long count); /* RtlGenRandom, in advapi32. */

__declspec(dllexport) int ProcessPrng(void *bytes, size_t count) { return SystemFunction036(bytes, count); }

int DllMainCRTStartup(void *library, unsigned long reason, void *reserved) { return 1; }
