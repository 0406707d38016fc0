/* Philox4x32-10, word for word as in kernels/random.py. A graph gives the stream by pointer, or it would freeze. */
KERNEL philox(Index count, Index firstBlock, Uint32 *words, Uint64 key, Uint64 stream, const double *streamAt)
{
    if (streamAt)
        stream = (Uint64)*streamAt;
    FOR_EACH(block, (count + 3) / 4) {
        const Index counter = firstBlock + block;
        Uint32 c[4] = {(Uint32)counter, (Uint32)(counter >> 32), (Uint32)stream, (Uint32)(stream >> 32)};
        Uint32 k0 = (Uint32)key, k1 = (Uint32)(key >> 32);
        for (int round = 0; round < 10; round++) {
            const Uint64 p0 = (Uint64)c[0] * 0xD2511F53u, p1 = (Uint64)c[2] * 0xCD9E8D57u;
            c[0] = (Uint32)(p1 >> 32) ^ c[1] ^ k0;
            c[1] = (Uint32)p1;
            c[2] = (Uint32)(p0 >> 32) ^ c[3] ^ k1;
            c[3] = (Uint32)p0;
            k0 += 0x9E3779B9u;
            k1 += 0xBB67AE85u;
        }
        for (int k = 0; k < 4; k++)
            if (4 * block + k < count)
                words[4 * block + k] = c[k];
    }
}
