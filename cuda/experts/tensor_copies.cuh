// How the Hopper kernels bring the experts' matrices, and their places, into shared memory.
#pragma once

#include "cuda/experts/products.cuh"
#include "cuda/linear/hopper.cuh"
#include "cuda/tensor_map.cuh"

// Operands lie in boxes of up to 64 lines, each of 64 elements, swizzled.
constexpr int BOX = 64, BOX_LINE_BYTES = 2 * BOX, BOX_BYTES = BOX * BOX_LINE_BYTES;

DEVICE uint32_t box_pack(uint32_t box, int line, int pack) {
    return box + line * BOX_LINE_BYTES + (pack ^ line % 8) * 16;
}

struct mapped_product {
    CUtensorMap matrices[2]; // of each term, as [expert, line, element]
    grouped_product product;
};

inline bool map_product(cuda_context *context, mapped_product *mapped,
                        const grouped_product &product, unsigned box_lines) {
    *mapped = {.product = product};
    for (int i = 0; i < 2 && product.terms[i].x.width; i++) {
        const grouped_product::term &term = product.terms[i];
        cuuint64_t lines = product.transposed ? term.x.width : product.columns;
        cuuint64_t elements = product.transposed ? product.columns : term.x.width;
        if (!map_tensor(context, &mapped->matrices[i], term.matrices,
                        {.dimensions = 3,
                         .sizes = {elements, lines, cuuint64_t(product.routing.experts)},
                         .stride_bytes = {2 * elements, 2 * elements * lines},
                         .box = {BOX, box_lines, 1}}))
            return false;
    }
    return true;
}

DEVICE void box_copy(uint32_t to, const CUtensorMap &map, int expert, int line, int element,
                     uint32_t barrier, uint64_t policy) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
                 "l"(&map), "r"(element), "r"(line), "r"(expert), "r"(barrier), "l"(policy)
                 : "memory");
}
