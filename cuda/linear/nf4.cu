// `linear` for few rows and weights in NF4, which are dequantised in registers. It takes the same
// steps as portable.cu on the same values, and reads little more than a quarter of the bytes.
#include "cuda/ops/nf4.cuh"

#include "cuda/linear/output.cuh"

namespace {

constexpr int STAGES = 4;
constexpr int WARP_COLUMNS = 16; // two groups: side by side, or gates and their ups

// A block's tile, and the inputs in one stage. Padding puts eight lines in different banks.
template <int ROWS_, int WARPS, int DEPTH_> struct tile {
    static constexpr int ROWS = ROWS_, COLUMNS = WARPS * WARP_COLUMNS, DEPTH = DEPTH_;
    static constexpr int THREADS = WARPS * WARP, STRIPS = (ROWS + 15) / 16;
    static constexpr int BLOCKS = DEPTH / NF4_BLOCK, CODE_PACKS = 2 * BLOCKS;

    struct weight_line {
        uint4 codes[CODE_PACKS];
        float scales[4];
    };
    struct stage {
        weight_line weights[COLUMNS];
        uint4 x[ROWS][DEPTH / PACK + 1];
    };
};
using few_rows = tile<8, 2, 256>;
using more_rows = tile<32, 4, 128>;

// The row of the weights that a block has in one of its lines. Past the end it has the last again.
template <typename Tile> DEVICE int output_of(const linear &op, int line) {
    int parts = linear_parts(op), width = op.outputs / parts, run = WARP_COLUMNS / parts;
    int column = (blockIdx.y * Tile::COLUMNS + line - line % WARP_COLUMNS) / parts + line % run;
    return min(column, width - 1) + (line % WARP_COLUMNS >= run ? width : 0);
}

// A thread's share of the copies into each stage. Two threads take a line of weights.
template <typename T, typename Tile> struct fetcher {
    const linear &op;
    int line, half;
    const uint4 *codes;
    const float *scales;

    DEVICE explicit fetcher(const linear &op)
        : op(op), line(threadIdx.x / 2), half(threadIdx.x % 2) {
        int64_t first_block = int64_t{output_of<Tile>(op, line)} * (op.inputs / NF4_BLOCK);
        codes = reinterpret_cast<const uint4 *>(op.quantized.codes) + 2 * first_block + half;
        scales = op.quantized.scales + first_block;
    }

    DEVICE void weights(typename Tile::stage &to, int step) const {
#pragma unroll
        for (int i = 0; i < Tile::BLOCKS; i++) {
            int block = step * Tile::BLOCKS + i;
            if (block * NF4_BLOCK >= op.inputs)
                return;
            async_copy(shared_address(&to.weights[line].codes[2 * i + half]), codes + 2 * block);
            if (i % 2 == half)
                async_copy_word(shared_address(&to.weights[line].scales[i]), scales + block);
        }
    }

    // Rows past the end are left as they are, and reach only sums that are not stored.
    DEVICE void x(typename Tile::stage &to, int step) const {
        constexpr int PACKS = Tile::DEPTH / PACK;
        int pack = threadIdx.x % PACKS, input = step * Tile::DEPTH + pack * PACK;
#pragma unroll
        for (int i = 0; i < Tile::ROWS; i += Tile::THREADS / PACKS) {
            int at = i + threadIdx.x / PACKS, row = blockIdx.x * Tile::ROWS + at;
            if (row < op.rows && input < op.inputs)
                async_copy(shared_address(&to.x[at][pack]),
                           static_cast<const T *>(op.x) + row * op.inputs + input);
        }
    }
};

// Adds the products of one of a stage's blocks of inputs.
template <typename T, typename Tile>
DEVICE void multiply(float (&sums)[Tile::STRIPS][2][4], const typename Tile::stage &from, int block,
                     nf4_levels levels) {
    int lane = threadIdx.x % WARP;
    const auto *lines = from.weights + threadIdx.x / WARP * WARP_COLUMNS + lane / 4;
    float scales[2] = {lines[0].scales[block], lines[8].scales[block]};
#pragma unroll
    for (int half = 0; half < 2; half++) {
        uint4 codes[2] = {lines[0].codes[2 * block + half], lines[8].codes[2 * block + half]};
        int pack = (block * NF4_BLOCK + half * 32) / PACK;
        uint32_t x[Tile::STRIPS][2][4] = {}; // for each of two steps
        if constexpr (Tile::ROWS == 8) {
            uint32_t both[4];
            load_matrices(both, shared_address(&from.x[lane % 8][pack + lane / 8]));
            for (int i = 0; i < 4; i++)
                x[0][i / 2][i % 2 * 2] = both[i];
        } else {
            for (int i = 0; i < 2 * Tile::STRIPS; i++)
                load_matrices(
                    x[i / 2][i % 2],
                    shared_address(&from.x[i / 2 * 16 + lane % 16][pack + i % 2 * 2 + lane / 16]));
        }
#pragma unroll
        for (int step = 0; step < 2; step++)
#pragma unroll
            for (int group = 0; group < 2; group++) {
                auto pair = [&](uint32_t word) {
                    return levels.pair<T>(word >> lane % 4 * 8, scales[group]);
                };
                uint32_t early = pair(step ? codes[group].z : codes[group].x);
                uint32_t late = pair(step ? codes[group].w : codes[group].y);
#pragma unroll
                for (int strip = 0; strip < Tile::STRIPS; strip++)
                    mma<T>(sums[strip][group], x[strip][step], early, late);
            }
    }
}

template <typename T, typename Tile>
__global__ void __launch_bounds__(Tile::THREADS) nf4_kernel(const __grid_constant__ linear op) {
    extern __shared__ __align__(16) char shared[];
    auto *stages = reinterpret_cast<typename Tile::stage *>(shared);
    int steps = (op.inputs + Tile::DEPTH - 1) / Tile::DEPTH;
    nf4_levels levels;
    fetcher<T, Tile> fetch(op);
    for (int step = 0; step < STAGES - 1; step++)
        fetch.weights(stages[step], step);
    dependency_trigger();
    dependency_wait();
    for (int step = 0; step < STAGES - 1; step++) {
        fetch.x(stages[step], step);
        async_commit();
    }

    float sums[Tile::STRIPS][2][4] = {};
    for (int step = 0; step < steps; step++) {
        async_wait<STAGES - 2>();
        __syncthreads();
        int ahead = step + STAGES - 1, blocks = op.inputs / NF4_BLOCK - step * Tile::BLOCKS;
        fetch.weights(stages[ahead % STAGES], ahead);
        fetch.x(stages[ahead % STAGES], ahead);
        async_commit();
        if (blocks >= Tile::BLOCKS) {
#pragma unroll
            for (int block = 0; block < Tile::BLOCKS; block++)
                multiply<T, Tile>(sums, stages[step % STAGES], block, levels);
        } else {
#pragma unroll 1
            for (int block = 0; block < blocks; block++)
                multiply<T, Tile>(sums, stages[step % STAGES], block, levels);
        }
    }
    int column = blockIdx.y * Tile::COLUMNS + threadIdx.x / WARP * WARP_COLUMNS;
#pragma unroll
    for (int strip = 0; strip < Tile::STRIPS; strip++)
        warp_output<T, 2>(op, blockIdx.x * Tile::ROWS + 16 * strip, column / linear_parts(op))
            .store(sums[strip], smaller(op.rows, (blockIdx.x + 1) * Tile::ROWS));
}

template <typename Tile> void launch(cuda_context *context, const linear &op) {
    dim3 grid(blocks_for(op.rows, Tile::ROWS), blocks_for(op.outputs, Tile::COLUMNS));
    cuda_launch(context, FOR_DTYPE(context, nf4_kernel, Tile),
                {grid, Tile::THREADS, STAGES * sizeof(typename Tile::stage), true}, op);
}

} // namespace

void linear_nf4(cuda_context *context, const linear &op) {
    if (op.rows <= few_rows::ROWS)
        launch<few_rows>(context, op);
    else
        launch<more_rows>(context, op);
}
