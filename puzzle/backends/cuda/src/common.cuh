/* Comes before every other source, after the definitions of T, the data's type, and of WIDTH.
 *
 * Every block has THREADS threads. Grids are bounded, and each kernel strides over whatever work is left.
 * launch.py reads the kernels' parameter lists, so their types must be among those that it knows. */

#define KERNEL extern "C" __global__ void

typedef long long Index;
typedef bool Bool;
typedef signed char Int8;
typedef short Int16;
typedef int Int32;
typedef long long Int64;
typedef unsigned char Uint8;
typedef unsigned short Uint16;
typedef unsigned int Uint32;
typedef unsigned long long Uint64;

enum { THREADS = 256, LANES = 32, WARPS = THREADS / LANES };

/* Neighbours that are moved by one instruction: single elements would leave most of the bandwidth unused. */
template <class Element> struct alignas(sizeof(Element) * WIDTH) Pack {
    Element at[WIDTH];
};

#define FOR_EACH(i, count) \
    for (Index i = blockIdx.x * (Index)THREADS + threadIdx.x; i < (count); i += gridDim.x * (Index)THREADS)
#define FOR_EACH_BY_WARP(i, count) \
    for (Index i = blockIdx.x * (Index)WARPS + threadIdx.x / LANES; i < (count); i += gridDim.x * (Index)WARPS)
#define FOR_EACH_BY_BLOCK(i, count) for (Index i = blockIdx.x; i < (count); i += gridDim.x)
#define ACROSS_WARP(i, count) for (Index i = threadIdx.x % LANES; i < (count); i += LANES)
#define ACROSS_BLOCK(i, count) for (Index i = threadIdx.x; i < (count); i += THREADS)
#define ACROSS_PACK(k) for (int k = 0; k < WIDTH; k++)

#define MINUS_INFINITY __uint_as_float(0xff800000u)
#define NOT_A_NUMBER __uint_as_float(0x7fc00000u)

__device__ inline bool isFirstLane() { return threadIdx.x % LANES == 0; }

__device__ inline Index least(Index a, Index b) { return a < b ? a : b; }

/* NaN beats any number, and the first of equals stays. */
__device__ inline bool beats(float value, float best) { return !(value <= best) && best == best; }

/* With no momentum the old value is not read, as it may be NaN. */
template <class Element> __device__ inline void blend(Element *out, float fresh, float scale, float momentum)
{
    *out = (Element)(scale * fresh + (momentum == 0.0f ? 0.0f : momentum * (float)*out));
}

/* These add in a fixed order, so results repeat. Every thread of the warp or block must call them. */
template <class Real> __device__ inline Real warpSum(Real value)
{
    for (int distance = LANES / 2; distance; distance /= 2)
        value += __shfl_xor_sync(0xffffffffu, value, distance);
    return value;
}

__device__ inline double blockSum(double value)
{
    __shared__ double byWarp[WARPS];
    value = warpSum(value);
    __syncthreads(); /* An earlier call may still be reading. */
    if (isFirstLane())
        byWarp[threadIdx.x / LANES] = value;
    __syncthreads();

    double sum = 0;
    for (int warp = 0; warp < WARPS; warp++)
        sum += byWarp[warp];
    return sum;
}

/* What is left of a sum over rows: parts is (chunks, 2, columns), and a warp adds `run` columns of one half. */
__device__ inline double sumParts(const double *parts, Index chunks, Index columns, int half, Index first, Index run)
{
    double sum = 0;
    ACROSS_WARP(i, chunks * run)
        sum += parts[(i / run * 2 + half) * columns + first + i % run];
    return warpSum(sum);
}

struct Words {
    Uint32 at[4];
};

/* Philox4x32-10 of the counter (block, stream), word for word as in kernels/random.py. */
__device__ inline Words philoxBlock(Index block, Uint64 stream, Uint64 key)
{
    Uint32 c0 = (Uint32)block, c1 = (Uint32)(block >> 32), c2 = (Uint32)stream, c3 = (Uint32)(stream >> 32);
    Uint32 k0 = (Uint32)key, k1 = (Uint32)(key >> 32);
    for (int round = 0; round < 10; round++) {
        const Uint64 p0 = (Uint64)c0 * 0xD2511F53u, p1 = (Uint64)c2 * 0xCD9E8D57u;
        c0 = (Uint32)(p1 >> 32) ^ c1 ^ k0;
        c1 = (Uint32)p1;
        c2 = (Uint32)(p0 >> 32) ^ c3 ^ k1;
        c3 = (Uint32)p0;
        k0 += 0x9E3779B9u;
        k1 += 0xBB67AE85u;
    }
    return {{c0, c1, c2, c3}};
}
