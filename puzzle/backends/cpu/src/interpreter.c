/* Runs a formula with no compiler: one instruction at a time, over a block that stays in the first-level cache.
 *
 * A slot stands for a block of values. They lie in the slot's own room, or in place in one of the arrays. */
#include "elementwise.h"
#include "functions.h"

#define ROOM_FLOATS (16 * 1024) /* As in interpreter.py, like the next and the lists below. */
#define MOST_SLOTS 1024

enum {
    ARRAY,    /* Points at array a, whose items have b bytes. */
    STORE,    /* Copies slot a to array b. */
    CONSTANT, /* The literal. */
    SCALAR,   /* Scalar a, as type c. */
    CONVERT,  /* Slot a, from type c to float. */
    ORDER,    /* -1, 0 or 1 as slot a is below, at or above slot b; both have type c. */
    /* The rest work on floats, and follow OPERATIONS in formula.py. */
    ADD, SUBTRACT, MULTIPLY, DIVIDE, NEGATIVE, ABS, SQRT, EXP, EXPM1, LOG, LOG1P, TANH, SIN, COS, ERF, RINT, POWER,
    MAXIMUM, MINIMUM, WHERE, LESS, LESS_EQUAL, EQUAL, NOT_EQUAL, AND, OR, NOT,
};

#define FOR_TYPES(DO) \
    DO(0, float) DO(1, int8_t) DO(2, uint8_t) DO(3, int16_t) DO(4, uint16_t) \
    DO(5, int32_t) DO(6, uint32_t) DO(7, int64_t) DO(8, uint64_t)

typedef struct {
    int32_t code, to, a, b, c;
    float literal;
} Instruction;

/* A `loop` is called after the instructions, with the first slots for its arrays. If there are none, it gets the
 * caller's. The first `once` of the `count` instructions give the same for every block. */
struct Program {
    Loop loop;
    int32_t once, count, block, keepsDenormals;
    Instruction list[];
};

#define EACH(...)                   \
    for (Index i = 0; i < n; i++) { \
        __VA_ARGS__;                \
    }                               \
    break
#define UNARY(expression) EACH(const float x = a[i]; to[i] = (expression))
#define BINARY(expression) EACH(const float x = a[i], y = b[i]; to[i] = (expression))

static void compute(int code, float *restrict to, const float *a, const float *b, const float *c, Index n)
{
    switch (code) {
    case ADD: BINARY(x + y);
    case SUBTRACT: BINARY(x - y);
    case MULTIPLY: BINARY(x * y);
    case DIVIDE: BINARY(x / y);
    case NEGATIVE: UNARY(-x);
    case ABS: UNARY(__builtin_fabsf(x));
    case SQRT: UNARY(__builtin_sqrtf(x));
    case EXP: UNARY(floatExp(x));
    case EXPM1: UNARY(floatExpm1(x));
    case LOG: UNARY(floatLogOfAny(x));
    case LOG1P: UNARY(floatLog1p(x));
    case TANH: UNARY(floatTanh(x));
    case SIN: UNARY(floatSin(x));
    case COS: UNARY(floatCos(x));
    case ERF: UNARY(floatErf(x));
    case RINT: UNARY(__builtin_rintf(x));
    case POWER: BINARY(__builtin_powf(x, y));
    case MAXIMUM: BINARY(((x > y) | (x != x)) ? x : y);
    case MINIMUM: BINARY(((x < y) | (x != x)) ? x : y);
    case WHERE: EACH(const float yes = b[i], no = c[i]; to[i] = a[i] != 0 ? yes : no);
    case LESS: BINARY(x < y);
    case LESS_EQUAL: BINARY(x <= y);
    case EQUAL: BINARY(x == y);
    case NOT_EQUAL: BINARY(x != y);
    case AND: BINARY((x != 0) & (y != 0));
    case OR: BINARY((x != 0) | (y != 0));
    case NOT: UNARY(x == 0);
    }
}

/* No scalar is wider than a float, so a block of them fits a slot. */
#define FILL(number, Type) case number: EACH(((Type *)to)[i] = (Type)value);
#define TO_FLOATS(number, Type) case number: EACH(to[i] = ((const Type *)a)[i]);
#define COMPARE(number, Type) \
    case number: EACH(const Type x = ((const Type *)a)[i], y = ((const Type *)b)[i]; to[i] = (x > y) - (x < y));

static void fill(int type, void *to, double value, Index n)
{
    switch (type) { FOR_TYPES(FILL) }
}

static void convert(int type, float *restrict to, const void *a, Index n)
{
    switch (type) { FOR_TYPES(TO_FLOATS) }
}

static void order(int type, float *restrict to, const void *a, const void *b, Index n)
{
    switch (type) { FOR_TYPES(COMPARE) }
}

static __attribute__((noinline)) void interpret(const Program *p, void *const *arrays, const double *scalars,
                                                Index begin, Index end)
{
    _Alignas(CACHE_LINE) float room[ROOM_FLOATS];
    void *slots[MOST_SLOTS];
    slots[0] = room; /* What an instruction names for an operand that it lacks. */

    for (Index first = 0; begin < end; begin += p->block, first = p->once) {
        const Index n = lesser(p->block, end - begin);
        for (const Instruction *s = p->list + first; s < p->list + p->count; s++) {
            void *to = room + s->to * p->block;
            switch (s->code) {
            case ARRAY: to = (char *)arrays[s->a] + begin * s->b; break;
            case STORE: convert(0, (float *)arrays[s->b] + begin, slots[s->a], n); continue;
            case CONSTANT: fill(0, to, s->literal, n); break;
            case SCALAR: fill(s->c, to, scalars[s->a], n); break;
            case CONVERT: convert(s->c, to, slots[s->a], n); break;
            case ORDER: order(s->c, to, slots[s->a], slots[s->b], n); break;
            default: compute(s->code, to, slots[s->a], slots[s->b], slots[s->c], n);
            }
            slots[s->to] = to;
        }
        if (p->loop)
            p->loop(slots, NULL, 0, n);
    }
}

void runProgram(const Program *program, void *const *arrays, const double *scalars, Index begin, Index end)
{
    if (!program->count) {
        program->loop(arrays, scalars, begin, end);
    } else if (program->keepsDenormals) {
        const uint64_t mode = floatMode();
        setFloatMode(mode & ~(uint64_t)FLUSH_DENORMALS);
        interpret(program, arrays, scalars, begin, end);
        setFloatMode(mode);
    } else {
        interpret(program, arrays, scalars, begin, end);
    }
}
