/* bfloat16 is the upper half of a float32. It is held as Uint16, since NumPy has no such type. */

/* To the nearest, and to the even one of two. NaN stays NaN, which the carry of rounding could undo. */
KERNEL narrow(Index count, Index packs, const Pack<float> *x, Pack<Uint16> *y)
{
    FOR_EACH(i, count) {
        const Pack<float> wide = x[i];
        Pack<Uint16> rounded;
        ACROSS_PACK(k) {
            const Uint32 bits = __float_as_uint(wide.at[k]);
            rounded.at[k] = wide.at[k] != wide.at[k] ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
        }
        y[i] = rounded;
    }
}

KERNEL widen(Index count, Index packs, const Pack<Uint16> *x, Pack<float> *y)
{
    FOR_EACH(i, count) {
        const Pack<Uint16> rounded = x[i];
        Pack<float> wide;
        ACROSS_PACK(k)
            wide.at[k] = __uint_as_float((Uint32)rounded.at[k] << 16);
        y[i] = wide;
    }
}
