// Every 16-bit value, and every boundary between two, against the definitions of the formats.
#include <math.h>

#include "common/base/dtype.h"
#include "common/base/memory.h"
#include "tests/support/support.h"

enum { VALUES = 1 << 16, SIGN = 1 << 15 };

static int fraction_bits(enum dtype dtype) {
    return dtype == DTYPE_BF16 ? 7 : 10;
}

static int infinity_of(enum dtype dtype) {
    return SIGN - (1 << fraction_bits(dtype));
}

// Takes the code of infinity for the next power of two, as rounding does.
static double magnitude_of(int code, enum dtype dtype) {
    int bits = fraction_bits(dtype), bias = (1 << (14 - bits)) - 1;
    int exponent = code >> bits, fraction = code % (1 << bits);
    return exponent ? ldexp(fraction + (1 << bits), exponent - bias - bits)
                    : ldexp(fraction, 1 - bias - bits);
}

static int narrowed(float value, enum dtype dtype) {
    uint16_t code;
    dtype_convert(&code, dtype, &value, DTYPE_FP32, 1);
    return code;
}

static void check_code(int code, enum dtype dtype) {
    int unsigned_code = code % SIGN, infinity = infinity_of(dtype);
    float wide, sign = code >= SIGN ? -1.0F : 1.0F;
    dtype_convert(&wide, DTYPE_FP32, &(uint16_t){code}, dtype, 1);
    if (unsigned_code > infinity) {
        INVARIANT(isnan(wide) && narrowed(wide, dtype) % SIGN > infinity);
        return;
    }
    double magnitude = unsigned_code == infinity ? INFINITY : magnitude_of(unsigned_code, dtype);
    INVARIANT(wide == sign * magnitude && copysignf(1, wide) == sign);
    INVARIANT(narrowed(wide, dtype) == code);
    if (unsigned_code == infinity)
        return;
    float tie = sign * (float)((magnitude + magnitude_of(unsigned_code + 1, dtype)) / 2);
    INVARIANT(narrowed(nextafterf(tie, 0), dtype) == code);
    INVARIANT(narrowed(tie, dtype) == code + code % 2);
    INVARIANT(narrowed(nextafterf(tie, sign * INFINITY), dtype) == code + 1);
}

Test(dtype, every_value_widens_exactly_and_narrows_to_the_nearest_even) {
    const union {
        uint32_t bits;
        float value;
    } faint_nan = {0x7f800001};
    for (enum dtype dtype = DTYPE_BF16; dtype <= DTYPE_FP16; dtype++) {
        for (int code = 0; code < VALUES; code++)
            check_code(code, dtype);
        cr_assert_gt(narrowed(faint_nan.value, dtype), infinity_of(dtype));
    }
}

Test(dtype, one_half_type_becomes_the_other_by_way_of_fp32) {
    enum { COUNT = VALUES - 1 }; // not a whole number of blocks
    uint16_t *codes = NEW(uint16_t, VALUES), *direct = NEW(uint16_t, VALUES);
    float *wide = NEW(float, VALUES);
    for (int code = 0; code < VALUES; code++)
        codes[code] = code;
    for (enum dtype from = DTYPE_BF16; from <= DTYPE_FP16; from++) {
        enum dtype to = from == DTYPE_BF16 ? DTYPE_FP16 : DTYPE_BF16;
        dtype_convert(direct, to, codes, from, COUNT);
        dtype_convert(wide, DTYPE_FP32, codes, from, COUNT);
        for (int code = 0; code < COUNT; code++)
            INVARIANT(direct[code] == narrowed(wide[code], to));
        cr_assert_eq(direct[COUNT], 0);
    }
    free(codes);
    free(direct);
    free(wide);
}
