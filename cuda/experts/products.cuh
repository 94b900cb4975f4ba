// The two kinds of product that the experts' linear maps and their gradients are made of, and how
// their places are cut into tiles.
#pragma once

#include "cuda/context.cuh"

// An array with `width` elements for each place, or for each row.
struct place_array {
    const void *data;
    int width;
    bool by_row;
};

// y = scale * the sum of the terms x * matrix^T, as one chain through both. The second is LoRA's,
// and has no width if there is none.
struct grouped_product {
    struct routing routing;
    int columns;
    struct term {
        place_array x;
        const void *matrices; // [experts, columns, x.width]
    } terms[2];
    bool transposed; // the matrices are [experts, x.width, columns]
    float scale;
    void *y, *activated; // as in `grouped_linear`
};

// For each expert, sums += left^T * right over its places.
struct grouped_outer_product {
    struct routing routing;
    place_array left, right;
    float *sums; // [experts, left.width, right.width]
};

// With a second term, the launch before must be the `product_portable` that makes its x.
void product_portable(cuda_context *context, const grouped_product &product);
void product_decode_hopper(cuda_context *context, const grouped_product &product);
void product_hopper(cuda_context *context, const grouped_product &product);

void outer_product_portable(cuda_context *context, const grouped_outer_product &product);
void outer_product_hopper(cuda_context *context, const grouped_outer_product &product);

constexpr int NARROW_WIDTH = 32; // up to which a product is left to tiles 16 wide

// The time goes in reading the matrices, and most experts' places fit one tile of 16.
inline bool has_few_places(const routing &routing) {
    return routing_places(&routing) <= 10 * routing.experts;
}

// However the rows are routed.
inline unsigned most_tiles(const routing &routing, int tile_places) {
    int64_t places = routing_places(&routing), touched = smaller(places, routing.experts);
    return touched + (places - touched) / tile_places;
}

// The routing is read past L1, since a kernel may read it before its `dependency_wait`.
DEVICE int row_of_place(const routing &routing, int place) {
    return static_cast<unsigned>(__ldcg(routing.origins + place)) / routing.chosen;
}

// Places [first, end), all of one expert.
struct place_tile {
    int expert, first, end;
};

// Each expert's places are cut into tiles of PLACES, which are numbered in order. One past the last
// is empty. A whole warp calls this.
template <int PLACES> DEVICE place_tile find_tile(const routing &routing, int number) {
    constexpr int EACH = 4; // neighbouring experts of a lane
    int lane = threadIdx.x % WARP;
    for (int base = 0; base < routing.experts; base += EACH * WARP) {
        int starts[EACH + 1], tiles[EACH], own = 0;
#pragma unroll
        for (int i = 0; i <= EACH; i++)
            starts[i] = __ldcg(routing.starts + min(base + EACH * lane + i, routing.experts));
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            tiles[i] = (starts[i + 1] - starts[i] + PLACES - 1) / PLACES;
            own += tiles[i];
        }
        int through = own;
#pragma unroll
        for (int distance = 1; distance < WARP; distance *= 2) {
            int earlier = __shfl_up_sync(ALL_LANES, through, distance);
            through += lane >= distance ? earlier : 0;
        }

        place_tile tile = {};
        int within = number - (through - own);
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            int first = starts[i] + within * PLACES;
            if (within >= 0 && within < tiles[i])
                tile = {base + EACH * lane + i, first, min(first + PLACES, starts[i + 1])};
            within -= tiles[i];
        }
        number -= __shfl_sync(ALL_LANES, through, WARP - 1);
        if (number < 0)
            return {__reduce_max_sync(ALL_LANES, tile.expert),
                    __reduce_max_sync(ALL_LANES, tile.first),
                    __reduce_max_sync(ALL_LANES, tile.end)};
    }
    return {};
}

// Calls visit(places, first column) for each tile of a block that stays on its multiprocessor.
// Those that run together have the same places, or the same expert.
template <int PLACES, int COLUMNS, typename Visit>
DEVICE void for_each_tile(const grouped_product &product, Visit visit) {
    int across = (product.columns + COLUMNS - 1) / COLUMNS;
    place_tile tile = find_tile<PLACES>(product.routing, blockIdx.x / across);
    for (int number = blockIdx.x; tile.first < tile.end; number += gridDim.x) {
        visit(tile, number % across * (product.activated ? COLUMNS / 2 : COLUMNS));
        tile = find_tile<PLACES>(product.routing, (number + gridDim.x) / across);
    }
}
