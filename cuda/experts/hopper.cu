// The grouped products for prefill and training on Hopper.
//
// A block stays on its multiprocessor and makes one tile of 128 by 256 after another. Its last
// warpgroup fills a ring of stages, running ahead into the next tile while the other two store.
// Matrices arrive by tensor copies. Places arrive by cp.async, which can gather them from their
// rows.
#include "cuda/experts/output.cuh"
#include "cuda/experts/wide_wgmma.cuh"

namespace {

constexpr int LEFT_BOXES = 2, RIGHT_BOXES = 4, STAGES = 4;
constexpr int ROWS = LEFT_BOXES * BOX, COLUMNS = RIGHT_BOXES * BOX;
constexpr int STAGE_BYTES = (LEFT_BOXES + RIGHT_BOXES) * BOX_BYTES;
constexpr int CONSUMERS = LEFT_BOXES * WARPGROUP, THREADS = CONSUMERS + WARPGROUP;
constexpr int SWIZZLE_BYTES = 8 * BOX_LINE_BYTES,
              SHARED_BYTES = SWIZZLE_BYTES + STAGES * STAGE_BYTES;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int LINE_PACKS = BOX / PACK, LINES_AT_ONCE = WARPGROUP / LINE_PACKS;

// A position in the ring.
struct ring {
    uint32_t boxes, barriers;
    unsigned count; // of the stages before this one

    DEVICE uint32_t left() const {
        return boxes + count % STAGES * STAGE_BYTES;
    }
    DEVICE uint32_t right() const {
        return left() + LEFT_BOXES * BOX_BYTES;
    }
    DEVICE uint32_t full() const {
        return barriers + count % STAGES * 16;
    }
    DEVICE uint32_t empty() const {
        return full() + 8;
    }
    DEVICE int lap() const {
        return count / STAGES % 2;
    }
};

// Every thread calls this first. A stage is full after `arrivals`.
DEVICE ring open_ring(int arrivals) {
    extern __shared__ char shared[];
    __shared__ uint64_t barriers[STAGES][2];
    if (threadIdx.x < STAGES) {
        barrier_init(shared_address(&barriers[threadIdx.x][0]), arrivals);
        barrier_init(shared_address(&barriers[threadIdx.x][1]), CONSUMERS / WARP);
    }
    __syncthreads();
    dependency_wait();
    return {(shared_address(shared) + SWIZZLE_BYTES - 1) & ~(SWIZZLE_BYTES - 1U),
            shared_address(barriers), 0};
}

// The shuffle tells the compiler that the whole warp agrees.
DEVICE int uniform(int value) {
    return __shfl_sync(ALL_LANES, value, 0);
}

// Runs one of the two in each warpgroup, with the registers that it needs.
template <typename Produce, typename Consume>
DEVICE void take_role(Produce produce, Consume consume) {
    if (uniform(threadIdx.x / WARPGROUP) == LEFT_BOXES) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
        produce();
        async_commit();
        async_wait<0>();
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 216;");
        consume();
    }
}

// A warpgroup's half of a tile.
template <typename T, bool LEFT_BY_DEPTH, bool RIGHT_BY_DEPTH> struct half_tile {
    uint32_t bits[WIDE_GROUPS][4] = {};
    uint32_t held = 0; // the `empty` barrier of the stage that is still being read

    DEVICE void release() {
        if (held && threadIdx.x % WARP == 0)
            barrier_arrive(held);
    }

    template <int STEPS> DEVICE void add_stages(ring &at, int stages) {
        uint32_t own = uniform(threadIdx.x / WARPGROUP) * BOX_BYTES;
#pragma unroll 1
        for (int stage = 0; stage < stages; stage++, at.count++) {
            barrier_wait(at.full(), at.lap());
            async_proxy_fence();
            wgmma_begin();
#pragma unroll
            for (int step = 0; step < STEPS; step++)
                wide_wgmma<T, LEFT_BY_DEPTH, RIGHT_BY_DEPTH>(bits, at.left() + own, at.right(),
                                                             step);
            wgmma_commit();
            wgmma_wait<1>();
            release();
            held = at.empty();
        }
    }

    // `second_depth` is LoRA's rank, which most often needs one step of a stage.
    DEVICE void multiply(ring &at, int depth, int second_depth, float (&sums)[WIDE_GROUPS][4]) {
        bool one_step = second_depth > 0 && second_depth <= 16;
        wgmma_pin(bits);
        add_stages<BOX / 16>(at,
                             (depth + BOX - 1) / BOX + (second_depth + BOX - 1) / BOX - one_step);
        add_stages<1>(at, one_step);
        wgmma_wait<0>();
        wgmma_pin(bits);
        release();
#pragma unroll
        for (int i = 0; i < 4 * WIDE_GROUPS; i++)
            sums[i / 4][i % 4] = __uint_as_float(bits[i / 4][i % 4]);
    }
};

template <bool TRANSPOSED>
DEVICE void fetch_matrix(const mapped_product &in, int term, ring at, int expert, int column,
                         int depth) {
    const grouped_product &product = in.product;
    barrier_expect(at.full(), RIGHT_BOXES * BOX_BYTES);
#pragma unroll
    for (int box = 0; box < RIGHT_BOXES; box++) {
        int half = product.activated ? product.columns / 2 : COLUMNS / 2;
        int first = column + box / 2 * half + box % 2 * BOX;
        box_copy(at.right() + box * BOX_BYTES, in.matrices[term], expert,
                 TRANSPOSED ? depth : first, TRANSPOSED ? first : depth, at.full(),
                 cache_policy(false));
    }
}

// Lines past the tile's places repeat its last.
template <typename T, bool TRANSPOSED>
DEVICE void fetch_term(const mapped_product &in, int term, ring &at, place_tile tile, int column) {
    const place_array &x = in.product.terms[term].x;
    int line = (threadIdx.x - CONSUMERS) / LINE_PACKS, pack = threadIdx.x % LINE_PACKS;
    const T *sources[ROWS / LINES_AT_ONCE];
#pragma unroll
    for (int i = 0; i < ROWS / LINES_AT_ONCE; i++) {
        int place = min(tile.first + i * LINES_AT_ONCE + line, tile.end - 1);
        int64_t row = x.by_row ? row_of_place(in.product.routing, place) : place;
        sources[i] = static_cast<const T *>(x.data) + row * x.width;
    }
    for (int depth = 0; depth < x.width; depth += BOX, at.count++) {
        barrier_wait(at.empty(), at.lap() ^ 1);
        if (threadIdx.x == CONSUMERS)
            fetch_matrix<TRANSPOSED>(in, term, at, tile.expert, column, depth);
        int element = depth + pack * PACK;
        bool valid = element < x.width;
#pragma unroll
        for (int i = 0; i < ROWS / LINES_AT_ONCE; i++)
            async_copy(box_pack(at.left(), line, pack) + i * LINES_AT_ONCE * BOX_LINE_BYTES,
                       sources[i] + (valid ? element : 0), valid);
        barrier_arrive_after_copies(at.full());
    }
}

// Calls visit(all of an expert's places, first row, first column) for each of the block's tiles.
template <typename Visit>
DEVICE void for_each_tile(const grouped_outer_product &product, Visit visit) {
    int across = (product.right.width + COLUMNS - 1) / COLUMNS;
    int each = across * ((product.left.width + ROWS - 1) / ROWS);
    for (int number = blockIdx.x; number < each * product.routing.experts; number += gridDim.x) {
        const int32_t *starts = product.routing.starts + number / each;
        place_tile places = {number / each, uniform(starts[0]), uniform(starts[1])};
        if (places.first < places.end)
            visit(places, number % each / across * ROWS, number % across * COLUMNS);
    }
}

// A producer's lines of a stage of an outer product. Past the places they are zeros.
struct place_lines {
    static constexpr int COUNT = BOX / LINES_AT_ONCE;
    int first, end;
    int origins[COUNT];

    DEVICE place_lines(const routing &routing, int stage_first, int end)
        : first(stage_first + (threadIdx.x - CONSUMERS) / LINE_PACKS), end(end) {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            origins[i] = routing.origins[min(first + i * LINES_AT_ONCE, end - 1)];
    }

    template <typename T, int BOXES>
    DEVICE void fetch(uint32_t to, const place_array &array, unsigned chosen, int start) const {
        int line = (threadIdx.x - CONSUMERS) / LINE_PACKS, pack = threadIdx.x % LINE_PACKS;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            int place = first + i * LINES_AT_ONCE;
            int64_t row = array.by_row ? origins[i] / chosen : min(place, end - 1);
            const T *from = static_cast<const T *>(array.data) + row * array.width;
#pragma unroll
            for (int box = 0; box < BOXES; box++) {
                int element = start + box * BOX + pack * PACK;
                async_copy(
                    box_pack(to, line, pack) + (box * BOX + i * LINES_AT_ONCE) * BOX_LINE_BYTES,
                    from + min(element, array.width - PACK), place < end && element < array.width);
            }
        }
    }
};

#endif

template <typename T, bool TRANSPOSED>
__global__ void __launch_bounds__(THREADS, 1)
    product_kernel(const __grid_constant__ mapped_product in) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    const grouped_product &product = in.product;
    ring at = open_ring(WARPGROUP + 1);
    auto produce = [&](place_tile tile, int column) {
#pragma unroll 1
        for (int term = 0; term < 2; term++)
            fetch_term<T, TRANSPOSED>(in, term, at, tile, column);
    };
    auto consume = [&](place_tile tile, int column) {
        float sums[WIDE_GROUPS][4];
        half_tile<T, false, TRANSPOSED>().multiply(at, product.terms[0].x.width,
                                                   product.terms[1].x.width, sums);
        store_product<T>(product, sums, tile.first + threadIdx.x / WARP * 16, tile.end, column);
    };
    take_role([&] { for_each_tile<ROWS, COLUMNS>(product, produce); },
              [&] { for_each_tile<ROWS, COLUMNS>(product, consume); });
#endif
}

template <typename T>
__global__ void __launch_bounds__(THREADS, 1)
    outer_product_kernel(const __grid_constant__ grouped_outer_product product) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    const routing &routing = product.routing;
    ring at = open_ring(WARPGROUP);
    auto produce = [&](place_tile places, int row, int column) {
        for (int first = places.first; first < places.end; first += BOX, at.count++) {
            place_lines lines(routing, first, places.end);
            barrier_wait(at.empty(), at.lap() ^ 1);
            lines.fetch<T, LEFT_BOXES>(at.left(), product.left, routing.chosen, row);
            lines.fetch<T, RIGHT_BOXES>(at.right(), product.right, routing.chosen, column);
            barrier_arrive_after_copies(at.full());
        }
    };
    auto consume = [&](place_tile places, int row, int column) {
        float sums[WIDE_GROUPS][4];
        half_tile<T, true, true>().multiply(at, places.end - places.first, 0, sums);
        add_outer_product(product, sums, places.expert, row + threadIdx.x / WARP * 16, column);
    };
    take_role([&] { for_each_tile(product, produce); }, [&] { for_each_tile(product, consume); });
#endif
}

launch_shape shape_for(const cuda_context *context, int64_t tiles) {
    return {unsigned(smaller(tiles, context->processors)), THREADS, SHARED_BYTES, true};
}

} // namespace

void product_hopper(cuda_context *context, const grouped_product &product) {
    mapped_product in;
    if (!map_product(context, &in, product, BOX))
        return;
    int64_t tiles = most_tiles(product.routing, ROWS) * divide_up(product.columns, COLUMNS);
    cuda_launch(context,
                product.transposed ? FOR_DTYPE(context, product_kernel, true)
                                   : FOR_DTYPE(context, product_kernel, false),
                shape_for(context, tiles), in);
}

void outer_product_hopper(cuda_context *context, const grouped_outer_product &product) {
    int64_t each = divide_up(product.left.width, ROWS) * divide_up(product.right.width, COLUMNS);
    cuda_launch(context, FOR_DTYPE(context, outer_product_kernel),
                shape_for(context, each * product.routing.experts), product);
}
