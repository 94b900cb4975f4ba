// Describes an array to Hopper's copy engine.
#pragma once

#include "cuda/context.cuh"

// Each list starts with the dimension whose elements are adjacent, which has no stride.
struct tensor_layout {
    unsigned dimensions;
    cuuint64_t sizes[4], stride_bytes[3];
    cuuint32_t box[4]; // what one copy takes
};

// The elements have 16 bits, and a box lands in the 128-byte swizzle. What it holds outside the
// array reads as zero.
inline bool map_tensor(cuda_context *context, CUtensorMap *map, const void *array,
                       const tensor_layout &layout) {
    constexpr cuuint32_t STEPS[] = {1, 1, 1, 1};
    return cuda_check(context,
                      context->driver.cuTensorMapEncodeTiled(
                          map, CU_TENSOR_MAP_DATA_TYPE_UINT16, layout.dimensions,
                          const_cast<void *>(array), layout.sizes, layout.stride_bytes, layout.box,
                          STEPS, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                          CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
                      "describing an array to the copy engine");
}
