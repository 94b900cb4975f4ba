// `linear` for few rows and weights in NF4, which are dequantised in registers. It takes the same
// steps as portable.cu on the same values, and reads little more than a quarter of the bytes.
//
// A chain is not divided, so there are few warps, and the time is that of one warp's instructions.
// Those that multiply therefore leave all copying to others, and take as few outputs as will fill
// the device.
#include "cuda/ops/nf4.cuh"

#include "cuda/linear/output.cuh"

namespace {

constexpr int STAGES = 4;
constexpr int FETCH_THREADS = 4 * WARP; // the first of a block
constexpr int MAX_WARPS = 12;           // that multiply

// The two levels of each byte of codes, with a copy for each lane of half a warp, which has its
// own banks. One load from here is faster than two shuffles.
struct pair_table {
    static constexpr int COPIES = WARP / 2;
    float2 levels[256][COPIES];
};

DEVICE pair_table *table() {
    extern __shared__ __align__(16) char shared[];
    return reinterpret_cast<pair_table *>(shared);
}

DEVICE void fill_table() {
    nf4_levels levels;
    auto *twice = reinterpret_cast<float4 *>(table());
    for (int i = threadIdx.x - FETCH_THREADS; i < sizeof(pair_table) / sizeof *twice;
         i += blockDim.x - FETCH_THREADS) {
        float2 pair = levels.of_byte(i / (pair_table::COPIES / 2));
        twice[i] = {pair.x, pair.y, pair.x, pair.y};
    }
}

// A warp has GROUPS groups of 8 outputs: side by side, or gates and their ups. A stage has DEPTH
// inputs of the block's rows, and then of its lines of weights. An odd number of packs in a line
// puts eight lines in different banks.
template <int ROWS_, int GROUPS_, int DEPTH_> struct tile {
    static constexpr int ROWS = ROWS_, GROUPS = GROUPS_, DEPTH = DEPTH_;
    static constexpr int STRIPS = (ROWS + 15) / 16, WARP_LINES = 8 * GROUPS;
    static constexpr int BLOCKS = DEPTH / NF4_BLOCK, CODE_PACKS = 2 * BLOCKS;

    using x_line = uint4[DEPTH / PACK + 1];
    struct weight_line {
        uint4 codes[CODE_PACKS];
        float scales[4 * ((BLOCKS + 3) / 4 | 1)];
    };
    static constexpr int X_BYTES = ROWS * sizeof(x_line);
    static constexpr int WARP_BYTES = WARP_LINES * sizeof(weight_line);
};

// A block's part of the product. In a gated one, its lines are a run of gates and a run of ups.
template <typename Tile> struct block_share {
    int warps, parts, width; // of the outputs in each part
    int run, first;          // the block's own among those

    DEVICE explicit block_share(const linear &op)
        : warps((blockDim.x - FETCH_THREADS) / WARP), parts(linear_parts(op)),
          width(op.outputs / parts), run(warps * Tile::WARP_LINES / parts),
          first(blockIdx.y * run) {
    }

    DEVICE typename Tile::x_line *x(int step) const {
        char *stages = reinterpret_cast<char *>(table() + 1);
        return reinterpret_cast<typename Tile::x_line *>(
            stages + step % STAGES * (Tile::X_BYTES + warps * Tile::WARP_BYTES));
    }

    DEVICE typename Tile::weight_line *weights(int step) const {
        return reinterpret_cast<typename Tile::weight_line *>(x(step) + Tile::ROWS);
    }
};

// Copies the step's ITEMS of each of `lines` lines, which are `length` long, to lines of the type
// Line. What is past an end is left as it is, and reaches only sums that are not stored.
template <int ITEMS, typename Line, typename Item>
DEVICE void fetch_lines(void *to, const Item *from, int lines, int length, int step) {
    constexpr int AT_ONCE = FETCH_THREADS / ITEMS;
    int item = threadIdx.x % ITEMS, line = threadIdx.x / ITEMS;
    if (step * ITEMS + item >= length)
        return;
    uint32_t address = shared_address(to) + line * sizeof(Line) + item * sizeof(Item);
    from += line * length + step * ITEMS + item;
#pragma unroll 2
    for (; line < lines; line += AT_ONCE) {
        if constexpr (sizeof(Item) == sizeof(uint4))
            async_copy(address, from);
        else
            async_copy_word(address, from);
        address += AT_ONCE * sizeof(Line);
        from += AT_ONCE * length;
    }
}

template <typename Tile>
DEVICE void fetch_weights(const linear &op, const block_share<Tile> &share, int step) {
    using line = typename Tile::weight_line;
    int blocks = op.inputs / NF4_BLOCK, lines = min(share.run, share.width - share.first);
    for (int part = 0; part < share.parts; part++) {
        line *to = share.weights(step) + part * share.run;
        int64_t block = int64_t{part * share.width + share.first} * blocks;
        const auto *codes = reinterpret_cast<const uint4 *>(op.quantized.codes) + 2 * block;
        fetch_lines<Tile::CODE_PACKS, line>(to->codes, codes, lines, 2 * blocks, step);
        fetch_lines<Tile::BLOCKS, line>(to->scales, op.quantized.scales + block, lines, blocks,
                                        step);
    }
}

template <typename Tile>
DEVICE void fetch_x(const linear &op, const block_share<Tile> &share, int step) {
    int first = blockIdx.x * Tile::ROWS, packs = op.inputs / PACK;
    fetch_lines<Tile::DEPTH / PACK, typename Tile::x_line>(
        share.x(step), static_cast<const uint4 *>(op.x) + first * packs,
        smaller(Tile::ROWS, op.rows - first), packs, step);
}

// Every thread of the block comes here once a step: that stage has landed, and the last is free.
DEVICE void begin_step() {
    asm volatile("bar.sync 0;" ::: "memory");
}

template <typename Tile>
DEVICE void fetch(const linear &op, const block_share<Tile> &share, int steps) {
    for (int step = 0; step < STAGES - 1; step++)
        fetch_weights(op, share, step);
    dependency_wait();
    for (int step = 0; step < STAGES - 1; step++) {
        fetch_x(op, share, step);
        async_commit();
    }
    for (int ahead = STAGES - 1; ahead < steps + STAGES - 1; ahead++) {
        async_wait<STAGES - 2>();
        __syncwarp();
        begin_step();
        fetch_weights(op, share, ahead);
        fetch_x(op, share, ahead);
        async_commit();
    }
}

// A warp's sums, and where its lane reads in a stage.
template <typename T, typename Tile> struct multiplier {
    float sums[Tile::STRIPS][2][4] = {};
    uint32_t own_levels = shared_address(&table()->levels[0][threadIdx.x % pair_table::COPIES]);
    const typename Tile::x_line *x;
    const typename Tile::weight_line *lines[Tile::GROUPS];

    // The fragments of two steps of 16 inputs.
    DEVICE void load_x(uint32_t (&to)[Tile::STRIPS][2][4], int pack) const {
        int lane = threadIdx.x % WARP;
        if constexpr (Tile::ROWS == 8) {
            // The second step comes in the place of the first's lower rows, which are not stored.
            load_matrices(to[0][0],
                          shared_address(&x[lane % 8][pack + lane / 8 % 2 * 2 + lane / 16]));
            for (int i = 0; i < 4; i++)
                to[0][1][i] = to[0][0][i | 1];
        } else {
            for (int i = 0; i < 2 * Tile::STRIPS; i++)
                load_matrices(
                    to[i / 2][i % 2],
                    shared_address(&x[i / 2 * 16 + lane % 16][pack + i % 2 * 2 + lane / 16]));
        }
    }

    // Of a word of codes, this lane has one byte.
    DEVICE uint32_t dequantize(uint32_t word, float scale) const {
        uint32_t byte = __byte_perm(word, 0, 0x4440 | threadIdx.x % 4);
        float2 pair;
        asm("{ .reg .u32 at; mad.lo.u32 at, %2, %3, %4; ld.shared.v2.f32 {%0, %1}, [at]; }"
            : "=f"(pair.x), "=f"(pair.y)
            : "r"(byte), "n"(sizeof *pair_table::levels), "r"(own_levels));
        return pair_round<T>(pair.x * scale, pair.y * scale);
    }

    DEVICE void add_block(int block) {
        uint32_t weights[Tile::GROUPS][NF4_BLOCK / PACK];
#pragma unroll
        for (int i = 0; i < 2 * Tile::GROUPS; i++) {
            uint4 codes = lines[i / 2]->codes[2 * block + i % 2];
            uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
            float scale = lines[i / 2]->scales[block];
#pragma unroll
            for (int word = 0; word < 4; word++)
                weights[i / 2][i % 2 * 4 + word] = dequantize(words[word], scale);
        }
#pragma unroll
        for (int pack = 0; pack < NF4_BLOCK / PACK; pack += 4) {
            uint32_t rows[Tile::STRIPS][2][4];
            load_x(rows, block * NF4_BLOCK / PACK + pack);
#pragma unroll
            for (int step = 0; step < 2; step++)
#pragma unroll
                for (int i = 0; i < Tile::STRIPS * Tile::GROUPS; i++) {
                    int strip = i / Tile::GROUPS, group = i % Tile::GROUPS;
                    const uint32_t *pair = weights[group] + pack + 2 * step;
                    mma<T>(sums[strip][group], rows[strip][step], pair[0], pair[1]);
                }
        }
    }
};

template <typename T, typename Tile>
DEVICE void multiply(const linear &op, const block_share<Tile> &share, int steps) {
    int warp = (threadIdx.x - FETCH_THREADS) / WARP, first = warp * Tile::WARP_LINES / share.parts;
    int line = first + threadIdx.x % WARP / 4, between_groups = share.parts == 2 ? share.run : 8;
    multiplier<T, Tile> own;
    warp_output<T, 2> output(op, blockIdx.x * Tile::ROWS, share.first + first);
    if (Tile::GROUPS == 1)
        output.spans[1] = 0;
    fill_table();
    dependency_wait();
    for (int step = 0; step < steps; step++) {
        own.x = share.x(step);
        for (int group = 0; group < Tile::GROUPS; group++)
            own.lines[group] = share.weights(step) + line + group * between_groups;
        int blocks = op.inputs / NF4_BLOCK - step * Tile::BLOCKS;
        begin_step();
        if (blocks >= Tile::BLOCKS) {
#pragma unroll
            for (int block = 0; block < Tile::BLOCKS; block++)
                own.add_block(block);
        } else {
#pragma unroll 1
            for (int block = 0; block < blocks; block++)
                own.add_block(block);
        }
    }
#pragma unroll
    for (int strip = 0; strip < Tile::STRIPS; strip++, output.row += 16)
        output.store(own.sums[strip], smaller(op.rows, (blockIdx.x + 1) * Tile::ROWS));
}

template <typename T, typename Tile>
__global__ void __launch_bounds__(FETCH_THREADS + MAX_WARPS * WARP, 1)
    nf4_kernel(const __grid_constant__ linear op) {
    block_share<Tile> share(op);
    int steps = (op.inputs + Tile::DEPTH - 1) / Tile::DEPTH;
    dependency_trigger();
    // The shuffle tells the compiler that a warp goes one way.
    if (__shfl_sync(ALL_LANES, threadIdx.x, 0) < FETCH_THREADS)
        fetch(op, share, steps);
    else
        multiply<T>(op, share, steps);
}

// The warps that each multiprocessor would have, if all ran at once.
template <typename Tile> int warps_wanted(const cuda_context *context, const linear &op) {
    int blocks = max(1, context->processors / static_cast<int>(blocks_for(op.rows, Tile::ROWS)));
    return blocks_for(op.outputs, blocks * Tile::WARP_LINES);
}

template <typename Tile> int warps_allowed(const cuda_context *context) {
    int stage_bytes = (context->shared_limit_bytes - sizeof(pair_table)) / STAGES;
    return min((stage_bytes - Tile::X_BYTES) / Tile::WARP_BYTES, MAX_WARPS);
}

template <typename Tile> void launch(cuda_context *context, const linear &op) {
    int wanted = warps_wanted<Tile>(context, op);
    int waves = blocks_for(wanted, warps_allowed<Tile>(context)), warps = blocks_for(wanted, waves);
    size_t bytes = sizeof(pair_table) + STAGES * (Tile::X_BYTES + warps * Tile::WARP_BYTES);
    // One to a multiprocessor, or those that start early would crowd the first to come free.
    bytes = std::max<size_t>(bytes, context->shared_limit_bytes / 2 + KIB);
    dim3 grid(blocks_for(op.rows, Tile::ROWS), blocks_for(op.outputs, warps * Tile::WARP_LINES));
    cuda_launch(context, FOR_DTYPE(context, nf4_kernel, Tile),
                {grid, FETCH_THREADS + warps * WARP, bytes, true}, op);
}

} // namespace

void linear_nf4(cuda_context *context, const linear &op) {
    using narrow = tile<8, 1, 512>;
    constexpr int NARROW_WARPS = 8; // with more, their reads of x cost more than they gain
    int most = min(NARROW_WARPS, warps_allowed<narrow>(context));
    if (op.rows <= 8 && linear_parts(op) == 1 && warps_wanted<narrow>(context, op) <= most)
        launch<narrow>(context, op);
    else if (op.rows <= 8)
        launch<tile<8, 2, 256>>(context, op);
    else if (!context->hopper) // where shared memory may be small
        launch<tile<32, 2, 128>>(context, op);
    else if (op.rows <= 32)
        launch<tile<32, 2, 256>>(context, op);
    else
        launch<tile<64, 2, 128>>(context, op);
}
