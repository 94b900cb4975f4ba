// `linear` by cp.async and mma.sync, for any shape on any supported device.
#include "cuda/linear/output.cuh"

namespace {

constexpr int THREADS = 128;
constexpr int COLUMNS = 32;             // of a block's tile
constexpr int STEP = 128;               // inputs in a stage
constexpr int LINE_PACKS = STEP / PACK; // a line is one row's part of a stage
constexpr int LINE_BYTES = STEP * 2;

// A stage holds ROWS lines of x, then COLUMNS lines of weights. Every warp copies. With 16 rows,
// two warps share the columns; with 64, the four share the rows.
template <int ROWS> struct tile {
    static constexpr int WARP_COLUMNS = ROWS == 16 ? 16 : COLUMNS;
    static constexpr int STAGES = ROWS == 16 ? 6 : 4;
    static constexpr int STAGE_BYTES = (ROWS + COLUMNS) * LINE_BYTES;
    // Neighbouring blocks share weights when those are the larger, and otherwise rows.
    static constexpr bool ROWS_FIRST = ROWS == 16;
};

// Packs are permuted within a line, so that eight lines' copies of one fall in different banks.
DEVICE uint32_t pack_address(uint32_t stage, int line, int pack) {
    return stage + line * LINE_BYTES + (pack ^ line % 8) * 16;
}

template <typename T, int ROWS>
DEVICE void copy_stage(const linear &op, uint32_t stage, int step, int64_t first_row,
                       int first_column) {
    constexpr int WARP_COLUMNS = tile<ROWS>::WARP_COLUMNS;
    constexpr int LINES_AT_ONCE = THREADS / LINE_PACKS;
    int pack = threadIdx.x % LINE_PACKS, first_line = threadIdx.x / LINE_PACKS;
    int input = step * STEP + pack * PACK;
    auto copy_line = [&](int line, const void *matrix, int64_t row, bool valid) {
        valid = valid && input < op.inputs;
        async_copy(pack_address(stage, line, pack),
                   static_cast<const T *>(matrix) + (valid ? row * op.inputs + input : 0), valid);
    };
#pragma unroll
    for (int i = 0; i < ROWS; i += LINES_AT_ONCE) {
        int line = i + first_line;
        copy_line(line, op.x, first_row + line, first_row + line < op.rows);
    }

    int shift = linear_parts(op) - 1;
    int width = op.outputs >> shift, run = WARP_COLUMNS >> shift;
#pragma unroll
    for (int i = 0; i < COLUMNS; i += LINES_AT_ONCE) {
        int line = i + first_line;
        bool up = line % WARP_COLUMNS >= run;
        int column = (first_column >> shift) + line / WARP_COLUMNS * run + (line & (run - 1));
        copy_line(ROWS + line, op.weight, column + (up ? width : 0), column < width);
    }
}

template <typename T, int ROWS>
__global__ void __launch_bounds__(THREADS) portable_kernel(const __grid_constant__ linear op) {
    constexpr int WARP_COLUMNS = tile<ROWS>::WARP_COLUMNS, STAGES = tile<ROWS>::STAGES;
    extern __shared__ __align__(128) char shared[];
    auto stage_of = [&](int step) {
        return shared_address(shared) + step % STAGES * tile<ROWS>::STAGE_BYTES;
    };
    int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    int warp_row = warp % (ROWS / 16) * 16, warp_column = warp / (ROWS / 16) * WARP_COLUMNS;
    int64_t first_row = int64_t{tile<ROWS>::ROWS_FIRST ? blockIdx.x : blockIdx.y} * ROWS;
    int first_column = (tile<ROWS>::ROWS_FIRST ? blockIdx.y : blockIdx.x) * COLUMNS;
    int steps = (op.inputs + STEP - 1) / STEP;

    dependency_trigger();
    dependency_wait();
    warp_output<T, WARP_COLUMNS / 8> output(op, first_row + warp_row,
                                            (first_column + warp_column) / linear_parts(op));
    float sums[WARP_COLUMNS / 8][4] = {};

    for (int step = 1 - STAGES; step < steps; step++) {
        async_wait<STAGES - 2>();
        __syncthreads();
        int ahead = step + STAGES - 1;
        if (ahead < steps)
            copy_stage<T, ROWS>(op, stage_of(ahead), ahead, first_row, first_column);
        async_commit();
        if (step < 0 || warp_column >= COLUMNS)
            continue;
#pragma unroll
        for (int pack = 0; pack < LINE_PACKS; pack += 2) {
            uint32_t x[4], weights[4];
            load_matrices(x, pack_address(stage_of(step), warp_row + lane % 16, pack + lane / 16));
#pragma unroll
            for (int group = 0; group < WARP_COLUMNS / 8; group += 2) {
                int line = ROWS + warp_column + 8 * (group + lane / 16) + lane % 8;
                load_matrices(weights, pack_address(stage_of(step), line, pack + lane / 8 % 2));
                mma<T>(sums[group], x, weights[0], weights[1]);
                mma<T>(sums[group + 1], x, weights[2], weights[3]);
            }
        }
    }
    if (warp_column < COLUMNS)
        output.store(sums, op.rows);
}

template <int ROWS> void launch(cuda_context *context, const linear &op) {
    unsigned down = blocks_for(op.rows, ROWS), across = blocks_for(op.outputs, COLUMNS);
    dim3 grid = tile<ROWS>::ROWS_FIRST ? dim3(down, across) : dim3(across, down);
    size_t stages = smaller(tile<ROWS>::STAGES, divide_up(op.inputs, STEP));
    cuda_launch(context, FOR_DTYPE(context, portable_kernel, ROWS),
                {grid, THREADS, stages * tile<ROWS>::STAGE_BYTES, true}, op);
}

} // namespace

void linear_portable(cuda_context *context, const linear &op) {
    if (op.rows <= 32)
        launch<16>(context, op);
    else
        launch<64>(context, op);
}
