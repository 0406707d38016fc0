/* A graph gives the stream by pointer, or it would freeze. */
KERNEL philox(Index count, Index firstBlock, Uint32 *words, Uint64 key, Uint64 stream, const double *streamAt)
{
    if (streamAt)
        stream = (Uint64)*streamAt;
    FOR_EACH(block, (count + 3) / 4) {
        const Words drawn = philoxBlock(firstBlock + block, stream, key);
        for (int k = 0; k < 4; k++)
            if (4 * block + k < count)
                words[4 * block + k] = drawn.at[k];
    }
}
