/* What g++ needs to compile CUDA source. scheduler.cpp runs it, one block at a time. */
#pragma once

struct Coordinates {
    unsigned x, y, z;
};
extern Coordinates threadIdx, blockIdx, blockDim, gridDim;

void waitForBlock();
unsigned long long exchangeInWarp(unsigned long long mine, int laneMask);

#define __global__ __attribute__((visibility("hidden")))
#define __device__ static
#define __forceinline__ inline
#define __shared__ static
#define __syncthreads waitForBlock

/* Declared here, as <cmath> would take longer to compile than the kernels. */
extern "C" {
float fabsf(float), sqrtf(float), expf(float), expm1f(float), logf(float), log1pf(float), tanhf(float), sinf(float), cosf(float), erff(float);
float fmaxf(float, float), powf(float, float), rintf(float);
double sqrt(double);
}

static inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

template <class Value> static Value __shfl_xor_sync(unsigned members, Value value, int laneMask)
{
    if (members != 0xffffffffu)
        __builtin_trap();
    unsigned long long bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    bits = exchangeInWarp(bits, laneMask);
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

/* As a launch does, this takes a pointer to each argument. */
template <class... Parameters> struct Caller {
    template <unsigned long... positions> static void call(void (*kernel)(Parameters...), void **arguments)
    {
        if constexpr (sizeof...(positions) == sizeof...(Parameters))
            kernel(*(Parameters *)arguments[positions]...);
        else
            call<positions..., sizeof...(positions)>(kernel, arguments);
    }
};

template <class... Parameters> static void callKernel(void (*kernel)(Parameters...), void **arguments)
{
    Caller<Parameters...>::call(kernel, arguments);
}

#define EXPORT_CALL(name) \
    extern "C" void call_##name(void **arguments) { callKernel(name, arguments); }
