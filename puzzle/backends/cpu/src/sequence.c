/* Repeats recorded calls of kernels, without going back to Python between them. */
#include "common.h"

/* Every kernel takes at most seven arguments, each a pointer or a 64-bit integer. On every platform that we build for
 * these are passed alike, and a function ignores those beyond its own. */
typedef struct {
    void (*kernel)(Index, Index, Index, Index, Index, Index, Index);
    Index arguments[7];
} Call;

#if defined(__clang__)
__attribute__((no_sanitize("function")))
#endif
EXPORT void runSequence(const Call *calls, Index count)
{
    for (Index i = 0; i < count; i++) {
        const Index *a = calls[i].arguments;
        calls[i].kernel(a[0], a[1], a[2], a[3], a[4], a[5], a[6]);
    }
}
