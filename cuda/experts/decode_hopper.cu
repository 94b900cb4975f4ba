// The grouped products for decoding on Hopper, where the time goes in reading the matrices.
//
// A block stays on its multiprocessor and makes one tile of 16 places after another. Its last warp
// fills a ring of stages, and runs on into the next tile, so that memory never waits for a tile to
// start or end. Each of the other warps multiplies 16 columns, by the mma.sync of portable.cu.
#include "cuda/experts/output.cuh"
#include "cuda/experts/tensor_copies.cuh"
#include "cuda/experts/warp_tiles.cuh"

namespace {

constexpr int PLACES = 16, CONSUMERS = 4, COLUMNS = 16 * CONSUMERS;
constexpr int THREADS = (CONSUMERS + 1) * WARP;
// One warp cannot start smaller stages fast enough. Three leave room for LoRA's narrow product.
constexpr int DEPTH = 256, STAGES = 3;
constexpr int SLABS = DEPTH / BOX, SLAB_BYTES = COLUMNS * BOX_LINE_BYTES;
static_assert(DEPTH == WARP * PACK);

using place_lines = padded_lines<PLACES, DEPTH>;

struct block_memory {
    char matrices[STAGES][SLABS][SLAB_BYTES];
    char places[STAGES][place_lines::BYTES];
    uint64_t full[STAGES], empty[STAGES];
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <typename T> struct block {
    const CUtensorMap (&matrices)[2];
    const grouped_product &product;
    block_memory &memory;
    int lane = threadIdx.x % WARP, stage = 0, lap = 0;

    // Calls visit(first input, slabs) at each of a term's stages in the ring.
    template <typename Visit> DEVICE void each_stage(int term, Visit visit) {
        int width = product.terms[term].x.width;
#pragma unroll 1
        for (int start = 0; start < width; start += DEPTH) {
            visit(start, min((width - start + BOX - 1) / BOX, SLABS));
            stage = (stage + 1) % STAGES;
            lap ^= stage == 0;
        }
    }

    // A slab has two halves of lines. With an activation they are gates, and their ups.
    DEVICE void fetch_matrix(int term, int expert, int column, int start, int slabs) const {
        int half_distance = (product.activated ? product.columns : COLUMNS) / 2;
        uint32_t full = shared_address(&memory.full[stage]);
        barrier_expect(full, slabs * SLAB_BYTES);
        for (int slab = 0; slab < slabs; slab++)
            for (int half = 0; half < 2; half++)
                box_copy(shared_address(memory.matrices[stage][slab] + half * SLAB_BYTES / 2),
                         matrices[term], expert, column + half * half_distance, start + slab * BOX,
                         full, cache_policy(true));
    }

    // What lies in the lines past the tile's places reaches only sums that are not stored.
    DEVICE void fetch_term(int term, place_tile tile, int column) {
        const place_array &x = product.terms[term].x;
        int place = min(tile.first + lane, tile.end - 1);
        int row = x.by_row ? row_of_place(product.routing, place) : place;
        each_stage(term, [&](int start, int slabs) {
            barrier_wait(shared_address(&memory.empty[stage]), lap ^ 1);
            if (lane == 0)
                fetch_matrix(term, tile.expert, column, start, slabs);
            place_lines lines = {shared_address(memory.places[stage])};
            int element = start + lane * PACK;
            for (int line = 0; line < tile.end - tile.first; line++) {
                int64_t first = int64_t{__shfl_sync(ALL_LANES, row, line)} * x.width;
                async_copy(lines.at(line, lane * PACK),
                           static_cast<const T *>(x.data) + first + min(element, x.width - PACK),
                           element < x.width);
            }
            barrier_arrive_after_copies(shared_address(&memory.full[stage]));
        });
    }

    DEVICE void produce() {
        for_each_tile<PLACES, COLUMNS>(product, [&](place_tile tile, int column) {
            fetch_term(0, tile, column);
            dependency_wait();
            fetch_term(1, tile, column);
        });
        dependency_wait();
        async_commit();
        async_wait<0>();
    }

    // `line` is the one of the matrices that this lane gives to ldmatrix.
    DEVICE void add_slab(float (&sums)[2][4], int slab, int line) const {
        place_lines lines = {shared_address(memory.places[stage])};
        uint32_t matrix = shared_address(memory.matrices[stage][slab]);
#pragma unroll
        for (int step = 0; step < BOX / 16; step++) {
            uint32_t x[4], weights[4];
            load_matrices(x, lines.at(lane % 16, slab * BOX + 16 * step + lane / 16 * PACK));
            load_matrices(weights, box_pack(matrix, line, 2 * step + lane / 8 % 2));
            mma<T>(sums[0], x, weights[0], weights[1]);
            mma<T>(sums[1], x, weights[2], weights[3]);
        }
    }

    DEVICE void consume(int warp) {
        int own = warp * (product.activated ? 8 : 16);
        int line = own + lane % 8 + lane / 16 * (product.activated ? COLUMNS / 2 : 8);
        for_each_tile<PLACES, COLUMNS>(product, [&](place_tile tile, int column) {
            float sums[2][4] = {};
            for (int term = 0; term < 2; term++)
                each_stage(term, [&](int, int slabs) {
                    barrier_wait(shared_address(&memory.full[stage]), lap);
                    for (int slab = 0; slab < slabs; slab++)
                        add_slab(sums, slab, line);
                    async_proxy_fence();
                    __syncwarp();
                    if (lane == 0)
                        barrier_arrive(shared_address(&memory.empty[stage]));
                });
            store_product<T>(product, sums, tile.first, tile.end, column + own);
        });
    }
};

#endif

// With a second term it runs beside the launch that makes that term's x: see portable.cu.
template <typename T>
__global__ void __launch_bounds__(THREADS)
    decode_kernel(const __grid_constant__ mapped_product in) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(1024) char shared[];
    auto &memory = *reinterpret_cast<block_memory *>(shared);
    if (threadIdx.x < STAGES) {
        barrier_init(shared_address(&memory.full[threadIdx.x]), WARP + 1);
        barrier_init(shared_address(&memory.empty[threadIdx.x]), CONSUMERS);
    }
    map_prefetch(in.matrices[0]);
    __syncthreads();
    if (in.product.terms[1].x.width == 0)
        dependency_wait();
    dependency_trigger();
    block<T> self = {in.matrices, in.product, memory};
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    if (warp == CONSUMERS)
        self.produce();
    else
        self.consume(warp);
#endif
}

} // namespace

void product_decode_hopper(cuda_context *context, const grouped_product &product) {
    mapped_product in;
    if (!map_product(context, &in, product, COLUMNS / 2))
        return;
    int64_t tiles = most_tiles(product.routing, PLACES) * divide_up(product.columns, COLUMNS);
    unsigned blocks = smaller(tiles, context->processors);
    cuda_launch(context, FOR_DTYPE(context, decode_kernel),
                {blocks, THREADS, sizeof(block_memory), true}, in);
}
