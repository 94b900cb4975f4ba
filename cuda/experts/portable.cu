// The grouped products by mma.sync, for any shape on any supported device. Hopper runs them too
// for LoRA's narrow products.
#include "cuda/experts/output.cuh"
#include "cuda/experts/warp_tiles.cuh"

namespace {

using decoding_tiles = warp_tiles<16, 64, 1, 4, 128, 3>;
// A short sum spends much of its time starting and ending, which more blocks at once hide.
using short_decoding_tiles = warp_tiles<16, 64, 1, 4, 128, 2>;
constexpr int SHORT_WIDTH = 1024;
using narrow_decoding_tiles = warp_tiles<16, 16, 1, 1, 256, 3>;
using square_tiles = warp_tiles<128, 128, 2, 4, 32, 4>;
using narrow_tiles = warp_tiles<64, 16, 4, 1, 128, 3>;
using tall_tiles = warp_tiles<128, 16, 4, 1, 64, 3>;
using flat_tiles = warp_tiles<16, 128, 1, 4, 64, 3>;

// The column of the product that a tile has at `index`, or a negative number for none. With an
// activation, each warp has gates and then their ups.
template <typename Tiles>
DEVICE int column_at(const grouped_product &product, int first, int index) {
    constexpr int RUN = Tiles::WARP_COLUMNS / 2;
    if (!product.activated)
        return first + index < product.columns ? first + index : -1;
    int width = product.columns / 2, gate = first / 2 + index / (2 * RUN) * RUN + index % RUN;
    return gate < width ? gate + index / RUN % 2 * width : -1;
}

// A block makes one tile. Neighbouring blocks have the same places.
//
// With a second term it runs beside the launch that makes that term's x, and awaits it only there.
// That launch let this one start only after its own wait, so all else is already written.
template <typename T, typename Tiles, bool TRANSPOSED>
__global__ void __launch_bounds__(Tiles::THREADS)
    product_kernel(const __grid_constant__ grouped_product product) {
    constexpr int DEPTH = Tiles::DEPTH, THREADS = Tiles::THREADS;
    __shared__ int rows[Tiles::ROWS];
    int across = (product.columns + Tiles::COLUMNS - 1) / Tiles::COLUMNS;
    int first_column = blockIdx.x % across * Tiles::COLUMNS;
    int first_stages = (product.terms[0].x.width + DEPTH - 1) / DEPTH;
    int second_stages = (product.terms[1].x.width + DEPTH - 1) / DEPTH;
    if (second_stages == 0)
        dependency_wait();
    dependency_trigger();
    place_tile tile = find_tile<Tiles::ROWS>(product.routing, blockIdx.x / across);
    int places = tile.end - tile.first;
    if (places == 0) {
        dependency_wait();
        return;
    }
    if (threadIdx.x < places)
        rows[threadIdx.x] = product.terms[0].x.by_row
                                ? row_of_place(product.routing, tile.first + threadIdx.x)
                                : tile.first + threadIdx.x;

    block_product<T, Tiles, false, TRANSPOSED> block;
    block.run(first_stages + second_stages, [&](int stage, auto left, auto right) {
        bool second = stage >= first_stages;
        if (stage == first_stages)
            dependency_wait();
        const grouped_product::term &term = product.terms[second];
        int width = term.x.width, start = (second ? stage - first_stages : stage) * DEPTH;
        const T *x = static_cast<const T *>(term.x.data);
        const T *matrix =
            static_cast<const T *>(term.matrices) + int64_t{tile.expert} * product.columns * width;
        right.template for_each_pack<THREADS>([&](uint32_t to, int line, int element) {
            int column = column_at<Tiles>(product, first_column, TRANSPOSED ? element : line);
            int depth = start + (TRANSPOSED ? line : element);
            int offset = TRANSPOSED ? depth * product.columns + column : column * width + depth;
            bool valid = column >= 0 && depth < width;
            if constexpr (Tiles::ROWS == 16)
                async_copy_once(to, matrix + (valid ? offset : 0), valid);
            else
                async_copy(to, matrix + (valid ? offset : 0), valid);
        });
        left.template for_each_pack<THREADS>([&](uint32_t to, int line, int element) {
            if (line >= places) // whatever is there reaches only sums that are not stored
                return;
            int64_t row = second ? tile.first + line : rows[line];
            bool valid = start + element < width;
            async_copy(to, x + (valid ? row * width + start + element : 0), valid);
        });
    });

    int column = (first_column + Tiles::warp_column()) / (product.activated ? 2 : 1);
#pragma unroll
    for (int i = 0; i < Tiles::STRIPS; i++)
        store_product<T>(product, block.sums[i], tile.first + Tiles::warp_row() + 16 * i, tile.end,
                         column);
}

// A block adds to one tile of one expert's sums, going through the expert's places in order.
template <typename T, typename Tiles>
__global__ void __launch_bounds__(Tiles::THREADS)
    outer_product_kernel(const __grid_constant__ grouped_outer_product product) {
    const routing &routing = product.routing;
    int expert = blockIdx.z, row = blockIdx.y * Tiles::ROWS, column = blockIdx.x * Tiles::COLUMNS;
    int first = routing.starts[expert], end = routing.starts[expert + 1];
    if (first == end)
        return;
    auto copy = [&](auto lines, const place_array &array, int first_place, int first_element) {
        lines.template for_each_pack<Tiles::THREADS>([&](uint32_t to, int line, int element) {
            int place = min(first_place + line, end - 1);
            int64_t source =
                array.by_row ? unsigned(__ldg(routing.origins + place)) / routing.chosen : place;
            bool valid = first_place + line < end && first_element + element < array.width;
            int64_t offset = source * array.width + first_element + element;
            async_copy(to, static_cast<const T *>(array.data) + (valid ? offset : 0), valid);
        });
    };
    block_product<T, Tiles, true, true> block;
    block.run((end - first + Tiles::DEPTH - 1) / Tiles::DEPTH,
              [&](int stage, auto left, auto right) {
                  copy(left, product.left, first + stage * Tiles::DEPTH, row);
                  copy(right, product.right, first + stage * Tiles::DEPTH, column);
              });
#pragma unroll
    for (int i = 0; i < Tiles::STRIPS; i++)
        add_outer_product(product, block.sums[i], expert, row + Tiles::warp_row() + 16 * i,
                          column + Tiles::warp_column());
}

template <typename Tiles, bool TRANSPOSED>
void launch(cuda_context *context, const grouped_product &product) {
    unsigned blocks =
        most_tiles(product.routing, Tiles::ROWS) * blocks_for(product.columns, Tiles::COLUMNS);
    size_t bytes = block_product<bf16, Tiles, false, TRANSPOSED>::SHARED_BYTES;
    cuda_launch(context, FOR_DTYPE(context, product_kernel, Tiles, TRANSPOSED),
                {blocks, Tiles::THREADS, bytes, true}, product);
}

template <typename Tiles> void launch(cuda_context *context, const grouped_outer_product &product) {
    dim3 grid(blocks_for(product.right.width, Tiles::COLUMNS),
              blocks_for(product.left.width, Tiles::ROWS), product.routing.experts);
    size_t bytes = block_product<bf16, Tiles, true, true>::SHARED_BYTES;
    cuda_launch(context, FOR_DTYPE(context, outer_product_kernel, Tiles),
                {grid, Tiles::THREADS, bytes}, product);
}

} // namespace

void product_portable(cuda_context *context, const grouped_product &product) {
    bool narrow = product.columns <= NARROW_WIDTH;
    if (product.transposed && narrow)
        launch<narrow_tiles, true>(context, product);
    else if (product.transposed)
        launch<square_tiles, true>(context, product);
    else if (has_few_places(product.routing) && narrow)
        launch<narrow_decoding_tiles, false>(context, product);
    else if (has_few_places(product.routing) && product.terms[0].x.width <= SHORT_WIDTH)
        launch<short_decoding_tiles, false>(context, product);
    else if (has_few_places(product.routing))
        launch<decoding_tiles, false>(context, product);
    else if (narrow)
        launch<narrow_tiles, false>(context, product);
    else
        launch<square_tiles, false>(context, product);
}

void outer_product_portable(cuda_context *context, const grouped_outer_product &product) {
    if (product.right.width <= NARROW_WIDTH)
        launch<tall_tiles>(context, product);
    else if (product.left.width <= NARROW_WIDTH)
        launch<flat_tiles>(context, product);
    else
        launch<square_tiles>(context, product);
}
