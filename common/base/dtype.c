// Conversion between floating-point types on the host.
#include "common/base/dtype.h"

#include <stdbool.h>
#include <string.h>

#include "common/base/number.h"

const char *dtype_name(enum dtype dtype) {
    static const char *const names[DTYPE_COUNT] = {"fp32", "bf16", "fp16"};
    return names[dtype];
}

static uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static uint16_t round_to_bf16(float value) {
    uint32_t bits = bits_of(value);
    bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
    return is_nan ? 0x7fc0 : (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static uint16_t round_to_fp16(float value) {
    uint32_t sign = bits_of(value) >> 16 & 0x8000, magnitude = bits_of(value) & 0x7fffffff;
    uint32_t half;
    if (magnitude >= bits_of(65536.0F))
        half = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    else if (magnitude < bits_of(0x1p-14F)) // adding 0.5 rounds to the subnormals' unit, 2^-24
        half = bits_of(float_of(magnitude) + 0.5F) - bits_of(0.5F);
    else
        half = (magnitude - ((127U - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    return (uint16_t)(sign | half);
}

static float widen_fp16(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = (uint32_t)(half & 0x7fff) << 13;
    uint32_t special = (half & 0x7c00) == 0x7c00 ? 0x7f800000 : 0; // infinite, or not a number
    return float_of(sign | special | bits_of(float_of(magnitude) * 0x1p112F));
}

static void widen(float *to, const uint16_t *from, enum dtype dtype, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        to[i] = dtype == DTYPE_BF16 ? float_of((uint32_t)from[i] << 16) : widen_fp16(from[i]);
}

static void narrow(uint16_t *to, enum dtype dtype, const float *from, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        to[i] = dtype == DTYPE_BF16 ? round_to_bf16(from[i]) : round_to_fp16(from[i]);
}

void dtype_convert(void *to, enum dtype to_dtype, const void *from, enum dtype from_dtype,
                   int64_t count) {
    if (to_dtype == from_dtype) {
        memcpy(to, from, count * dtype_bytes(to_dtype));
    } else if (to_dtype == DTYPE_FP32) {
        widen(to, from, from_dtype, count);
    } else if (from_dtype == DTYPE_FP32) {
        narrow(to, to_dtype, from, count);
    } else {
        enum { BLOCK = 1024 };
        float wide[BLOCK];
        for (int64_t done = 0; done < count; done += BLOCK) {
            widen(wide, (const uint16_t *)from + done, from_dtype, smaller(BLOCK, count - done));
            narrow((uint16_t *)to + done, to_dtype, wide, smaller(BLOCK, count - done));
        }
    }
}
