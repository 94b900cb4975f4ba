// The adapters' gradients in two passes: one over dy, and one over x and dx. With a low rank, all
// of the time goes in moving those matrices.
//
// A block takes a strip of columns down a band of rows. What is summed across blocks goes to the
// workspace in fp32, and a last kernel adds it up in a fixed order.
#include "cuda/linear/adapters.cuh"
#include "cuda/linear/pack_tile.cuh"
#include "cuda/ops/activation.cuh"

namespace {

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr int STAGES = 3; // each of TILE_ROWS rows
constexpr int BLOCKS_PER_PROCESSOR = 2;
constexpr int SLICE_BYTES = TILE_ROWS * RANK_STEP * 2; // a slice is RANK_STEP of one adapter's rank

struct bands {
    int64_t rows; // in each, a multiple of TILE_ROWS
    unsigned count;
};

// As many as the device runs at once, with `across` blocks in each.
int64_t most_bands(const cuda_context *context, int64_t across) {
    return larger(1, BLOCKS_PER_PROCESSOR * context->processors / across);
}

bands cut_bands(const cuda_context *context, int64_t rows, int64_t across) {
    int64_t band_rows = round_up(divide_up(rows, most_bands(context, across)), TILE_ROWS);
    return {band_rows, blocks_for(rows, band_rows)};
}

// Calls fetch(stage, row) ahead of use(stage, row), for each TILE_ROWS rows of this block's band.
// All threads have finished with one stage before any uses the next.
template <typename Fetch, typename Use>
DEVICE void walk_band(int64_t band_rows, int64_t rows, Fetch fetch, Use use) {
    int64_t first = blockIdx.y * band_rows;
    int steps = static_cast<int>(divide_up(smaller(band_rows, rows - first), TILE_ROWS));
    for (int step = 1 - STAGES; step < steps; step++) {
        async_wait<STAGES - 2>();
        __syncthreads();
        int ahead = step + STAGES - 1;
        if (ahead < steps)
            fetch(ahead % STAGES, first + ahead * TILE_ROWS);
        async_commit();
        if (step >= 0)
            use(step % STAGES, first + step * TILE_ROWS);
    }
}

// A warp fetches a slice of `low_rank` or `d_low_rank`. Each lane's address is then also the one
// that it gives to `load_matrices`.
DEVICE void fetch_slice(uint32_t to, const void *matrix, const linear_adapters &adapters, int index,
                        int first_rank, int64_t first_row, int64_t rows) {
    int lane = threadIdx.x % WARP, rank = first_rank + lane / 16 * PACK;
    int64_t row = first_row + lane % 16;
    fetch_pack(to, matrix, row * stacked_rank(adapters) + index * adapters.rank + rank,
               row < rows && rank < adapters.rank);
}

// Two elements that are `stride` apart, as one operand.
DEVICE uint32_t gather_pair(const void *matrix, int64_t offset, int stride, bool valid) {
    const uint16_t *from = static_cast<const uint16_t *>(matrix) + offset;
    return valid ? from[0] | uint32_t{from[stride]} << 16 : 0;
}

// Adds up `terms` arrays of `count` floats, which start `stride` apart.
struct partial_sum {
    const float *partials;
    int64_t count, stride;
    int terms;
    void *to; // fp32, and added to; or with a width, rows of the back end's dtype
    int width, to_stride;
};

struct partial_sums {
    partial_sum items[2 * MAX_LINEAR_ADAPTERS];
};

// Lanes that share a pack, each with its own terms.
HOST_AND_DEVICE int ways_of(const partial_sum &sum) {
    return sum.terms > 8 ? 8 : 1;
}

template <typename T>
__global__ void __launch_bounds__(THREADS) sums_kernel(const __grid_constant__ partial_sums all) {
    const partial_sum &sum = all.items[blockIdx.y];
    int ways = ways_of(sum), way = threadIdx.x % ways;
    int64_t offset = int64_t{(blockIdx.x * THREADS + threadIdx.x) / ways} * PACK;
    bool wanted = offset < sum.count && sum.to;
    dependency_trigger();
    dependency_wait();
    pack total = {};
#pragma unroll 4
    for (int term = way; term < (wanted ? sum.terms : 0); term += ways) {
        pack values = pack_load<float>(sum.partials, term * sum.stride + offset);
        for (int i = 0; i < PACK; i++)
            total[i] += values[i];
    }
    if (ways > 1)
        for (float &value : total.values)
            value = warp_sum<8>(value);
    if (!wanted || way > 0)
        return;
    if (sum.width) {
        pack_store<T>(sum.to, offset / sum.width * sum.to_stride + offset % sum.width, total);
        return;
    }
    pack old = pack_load<float>(sum.to, offset);
    for (int i = 0; i < PACK; i++)
        total[i] += old[i];
    pack_store<float>(sum.to, offset, total);
}

void add_partials(cuda_context *context, const partial_sums &all, unsigned count) {
    int64_t longest = 0;
    for (const partial_sum &sum : all.items)
        longest = larger(longest, sum.count * ways_of(sum));
    cuda_launch(context, FOR_DTYPE(context, sums_kernel),
                {dim3(blocks_for(longest, THREADS * PACK), count), THREADS, 0, true}, all);
}

// The pass over dy. It takes a rank of one slice: with more, cuBLASLt is as fast.
namespace outputs {

constexpr int WARP_COLUMNS = 64, STRIP_COLUMNS = WARPS * WARP_COLUMNS;
constexpr int STEPS = WARP_COLUMNS / 16;
constexpr int LINE_BYTES = WARP_COLUMNS * 2, WARP_BYTES = TILE_ROWS * LINE_BYTES;
constexpr int STAGE_BYTES = WARPS * WARP_BYTES + SLICE_BYTES;

struct arguments {
    linear_adapters adapters;
    const void *dy;
    int64_t dy_stride, rows, band_rows;

    int first_strips[MAX_LINEAR_ADAPTERS + 1]; // of each adapter, and then how many there are
    float *d_low_rank;                         // [strips, rows, rank]
    float *d_b;                                // [bands, strips * STRIP_COLUMNS, rank]
};

// Packs are permuted within a line, so that eight lines' copies of one fall in different banks.
DEVICE uint32_t pack_offset(int line, int pack) {
    return line * LINE_BYTES + (pack ^ line % 8) * 16;
}

template <typename T>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_PROCESSOR)
    kernel(const __grid_constant__ arguments in) {
    extern __shared__ __align__(128) char shared[];
    __shared__ float4 shares[WARPS][2 * WARP]; // each warp's, of a slice of d_low_rank
    int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, rank = in.adapters.rank;
    int strip = blockIdx.x, index = 0;
    while (strip >= in.first_strips[index + 1])
        index++;
    const linear_adapter &adapter = in.adapters.items[index];
    int column = (strip - in.first_strips[index]) * STRIP_COLUMNS + warp * WARP_COLUMNS;
    uint32_t dy_tile = shared_address(shared) + warp * WARP_BYTES;
    uint32_t slice = shared_address(shared) + WARPS * WARP_BYTES + lane * 16;

    uint32_t b[STEPS][2][2]; // for each 8 of the rank
#pragma unroll
    for (int n = 0; n < 4 * STEPS; n++) {
        int output = column + n / 4 * 16 + n % 2 * 8 + lane % 4 * 2;
        int k = n / 2 % 2 * 8 + lane / 4;
        b[n / 4][n / 2 % 2][n % 2] =
            gather_pair(adapter.b, output * rank + k, rank, output < adapter.outputs && k < rank);
    }
    float d_b[STEPS][2][4] = {};
    dependency_wait();

    auto fetch = [&](int stage, int64_t first_row) {
        int output = column + lane % 8 * PACK;
#pragma unroll
        for (int i = 0; i < TILE_ROWS; i += 4) {
            int line = i + lane / 8;
            fetch_pack(dy_tile + stage * STAGE_BYTES + pack_offset(line, lane % 8), in.dy,
                       (first_row + line) * in.dy_stride + adapter.first + output,
                       first_row + line < in.rows && output < adapter.outputs);
        }
        if (warp == 0)
            fetch_slice(slice + stage * STAGE_BYTES, in.adapters.low_rank, in.adapters, index, 0,
                        first_row, in.rows);
    };
    auto use = [&](int stage, int64_t first_row) {
        uint32_t low_rank[4];
        load_matrices_transposed(low_rank, slice + stage * STAGE_BYTES);
        float share[2][4] = {};
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            uint32_t from =
                dy_tile + stage * STAGE_BYTES + pack_offset(lane % 16, 2 * step + lane / 16);
            uint32_t dy[4], turned[4];
            load_matrices(dy, from);
            load_matrices_transposed(turned, from);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                mma<T>(share[half], dy, b[step][half][0], b[step][half][1]);
                mma<T>(d_b[step][half], {turned[0], turned[2], turned[1], turned[3]},
                       low_rank[2 * half], low_rank[2 * half + 1]);
            }
        }
        for (int half = 0; half < 2; half++)
            shares[warp][half * WARP + lane] = {share[half][0], share[half][1], share[half][2],
                                                share[half][3]};
        __syncthreads();

        // Each thread totals one number, which lay in the lane `owner`.
        float total = 0;
        for (const float4 *each : shares)
            total += reinterpret_cast<const float *>(each)[threadIdx.x];
        int owner = threadIdx.x / 4 % WARP;
        int64_t row = first_row + owner / 4 + threadIdx.x / 2 % 2 * 8;
        int k = threadIdx.x / (4 * WARP) * 8 + owner % 4 * 2 + threadIdx.x % 2;
        if (row < in.rows && k < rank)
            in.d_low_rank[(strip * in.rows + row) * rank + k] = total;
    };
    walk_band(in.band_rows, in.rows, fetch, use);
    dependency_trigger();

    int64_t strips = gridDim.x;
    int64_t first_output = (blockIdx.y * strips + strip) * STRIP_COLUMNS + warp * WARP_COLUMNS;
#pragma unroll
    for (int n = 0; n < 4 * STEPS; n++) {
        const float(&sums)[4] = d_b[n / 4][n / 2 % 2];
        int64_t output = first_output + n / 4 * 16 + n % 2 * 8 + lane / 4;
        int k = n / 2 % 2 * 8 + lane % 4 * 2;
        if (k < rank)
            *reinterpret_cast<float2 *>(in.d_b + output * rank + k) = {sums[n % 2 * 2],
                                                                       sums[n % 2 * 2 + 1]};
    }
}

// `in` has all but the bands and the partial sums.
void launch(cuda_context *context, arguments in) {
    const linear_adapters &adapters = in.adapters;
    int strips = in.first_strips[adapters.count], rank = adapters.rank;
    bands cut = cut_bands(context, in.rows, strips);
    int64_t strip_floats = in.rows * rank, band_floats = int64_t{strips} * STRIP_COLUMNS * rank;
    in.band_rows = cut.rows;
    in.d_low_rank = static_cast<float *>(context->workspace);
    in.d_b = in.d_low_rank + strips * strip_floats;
    cuda_launch(context, FOR_DTYPE(context, kernel),
                {dim3(strips, cut.count), THREADS, STAGES * STAGE_BYTES, true}, in);

    partial_sums sums = {};
    for (int i = 0; i < adapters.count; i++) {
        int first = in.first_strips[i];
        sums.items[2 * i] = {.partials = in.d_low_rank + first * strip_floats,
                             .count = strip_floats,
                             .stride = strip_floats,
                             .terms = in.first_strips[i + 1] - first,
                             .to = skip_columns(adapters.d_low_rank, i * rank),
                             .width = rank,
                             .to_stride = stacked_rank(adapters)};
        sums.items[2 * i + 1] = {.partials = in.d_b + int64_t{first} * STRIP_COLUMNS * rank,
                                 .count = int64_t{adapters.items[i].outputs} * rank,
                                 .stride = band_floats,
                                 .terms = static_cast<int>(cut.count),
                                 .to = adapters.items[i].d_b};
    }
    add_partials(context, sums, 2 * adapters.count);
}

} // namespace outputs

// The pass over x and dx. A block has every slice. With an activation it reads `unactivated`, which
// it needs for the gradient, and makes x again from that.
namespace inputs {

constexpr int MAX_SLICES = 6;
constexpr int STRIP_COLUMNS = WARPS * TILE_COLUMNS;

// A stage has each thread's own two packs of these, and then the slices of d_low_rank.
enum { HELD_DX, HELD_X, HELD_UP, HELD_COUNT };
constexpr int PACKS_BYTES = HELD_COUNT * 2 * THREADS * 16;

struct arguments {
    linear_backward op;
    linear_adapters adapters;
    int64_t band_rows;
    float *d_a; // [bands, count * rank, inputs]
};

// An 8 x 8 matrix, of which each lane has a pair.
DEVICE uint32_t transpose(uint32_t pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

template <typename T, int SLICES>
__global__ void __launch_bounds__(THREADS, SLICES <= 2 ? BLOCKS_PER_PROCESSOR : 1)
    kernel(const __grid_constant__ arguments in) {
    constexpr int STAGE_BYTES = PACKS_BYTES + SLICES * SLICE_BYTES;
    extern __shared__ __align__(128) char shared[];
    const linear_backward &op = in.op;
    int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    int rank = in.adapters.rank, each = SLICES / in.adapters.count; // slices of an adapter
    int first_column = blockIdx.x * STRIP_COLUMNS + warp * TILE_COLUMNS;
    int column = first_column + lane % 4 * PACK;
    bool activated = op.activation != ACTIVATION_NONE, gated = activation_is_gated(op.activation);
    const void *source = activated ? op.unactivated : op.x;
    void *result = activated ? op.d_unactivated : op.dx;
    int stride = gated ? 2 * op.inputs : op.inputs; // of both
    auto held = [&](int stage, int which, int lower) {
        return reinterpret_cast<uint4 *>(shared + stage * STAGE_BYTES) +
               (2 * which + lower) * THREADS + threadIdx.x;
    };
    auto slice_at = [&](int stage, int slice) {
        return shared_address(shared) + stage * STAGE_BYTES + PACKS_BYTES + slice * SLICE_BYTES +
               lane * 16;
    };

    uint32_t a[SLICES][TILE_GROUPS][2];
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++)
#pragma unroll
        for (int n = 0; n < 2 * TILE_GROUPS; n++) {
            int k = slice % each * RANK_STEP + n % 2 * 8 + lane % 4 * 2;
            int input = first_column + operand_column(n / 2);
            a[slice][n / 2][n % 2] =
                gather_pair(in.adapters.items[slice / each].a, k * op.inputs + input, op.inputs,
                            k < rank && input < op.inputs);
        }
    pack_tile d_a[SLICES] = {};
    dependency_wait();

    auto fetch = [&](int stage, int64_t first_row) {
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            int64_t row = first_row + 8 * lower + lane / 4;
            bool valid = row < op.rows && column < op.inputs;
            auto to = [&](int which) { return shared_address(held(stage, which, lower)); };
            if (result)
                fetch_pack(to(HELD_DX), op.dx, row * op.inputs + column, valid);
            if (source)
                fetch_pack(to(HELD_X), source, row * stride + column, valid);
            if (gated)
                fetch_pack(to(HELD_UP), source, row * stride + op.inputs + column, valid);
        }
        if (warp < SLICES)
            fetch_slice(slice_at(stage, warp), in.adapters.d_low_rank, in.adapters, warp / each,
                        warp % each * RANK_STEP, first_row, op.rows);
    };
    auto use = [&](int stage, int64_t first_row) {
        pack_tile update = {};
#pragma unroll
        for (int slice = 0; slice < SLICES; slice++) {
            uint32_t d_low_rank[4];
            load_matrices(d_low_rank, slice_at(stage, slice));
            update.add_product<T>(d_low_rank, a[slice]);
        }

        uint32_t x_columns[TILE_GROUPS][2];
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            uint4 x = *held(stage, HELD_X, lower);
            pack d = pack_widen<T>(*held(stage, HELD_DX, lower)), d_up = {};
            pack addends = update.row(lower);
            for (int i = 0; i < PACK; i++)
                d[i] = fmaf(in.adapters.scale, addends[i], d[i]);
            if (activated) {
                pack before = pack_widen<T>(x), up = pack_widen<T>(*held(stage, HELD_UP, lower));
                x = pack_round<T>(pack_activate(op.activation, before, up));
                pack_activate_backward(op.activation, before, up, d, d_up);
            }
            int64_t row = first_row + 8 * lower + lane / 4;
            if (result && row < op.rows && column < op.inputs) {
                pack_store<T>(result, row * stride + column, d);
                if (gated)
                    pack_store<T>(result, row * stride + op.inputs + column, d_up);
            }
            uint32_t pairs[TILE_GROUPS] = {x.x, x.y, x.z, x.w};
#pragma unroll
            for (int group = 0; group < TILE_GROUPS; group++)
                x_columns[group][lower] = transpose(pairs[group]);
        }

#pragma unroll
        for (int slice = 0; slice < SLICES; slice++) {
            uint32_t turned[4];
            load_matrices_transposed(turned, slice_at(stage, slice));
            d_a[slice].template add_product<T>({turned[0], turned[2], turned[1], turned[3]},
                                               x_columns);
        }
    };
    walk_band(in.band_rows, op.rows, fetch, use);
    dependency_trigger();

#pragma unroll
    for (int n = 0; n < 2 * SLICES; n++) {
        int slice = n / 2, k = slice % each * RANK_STEP + n % 2 * 8 + lane / 4;
        int64_t row = blockIdx.y * stacked_rank(in.adapters) + slice / each * rank + k;
        pack sums = d_a[slice].row(n % 2);
        for (float &value : sums.values)
            value *= in.adapters.scale;
        if (k < rank && column < op.inputs)
            pack_store<float>(in.d_a, row * op.inputs + column, sums);
    }
}

template <typename T>
void (*const KERNELS[MAX_SLICES])(arguments) = {kernel<T, 1>, kernel<T, 2>, kernel<T, 3>,
                                                kernel<T, 4>, kernel<T, 5>, kernel<T, 6>};

} // namespace inputs

} // namespace

bool output_gradients_own(cuda_context *context, const linear_backward &op) {
    using namespace outputs;
    const linear_adapters &adapters = *op.adapters;
    arguments in = {.adapters = adapters, .dy_stride = op.dy_stride};
    for (int i = 0; i < adapters.count; i++)
        in.first_strips[i + 1] =
            in.first_strips[i] + blocks_for(adapters.items[i].outputs, STRIP_COLUMNS);

    // The workspace takes the partial d_b of the most bands, and d_low_rank for some of the rows.
    int64_t strips = in.first_strips[adapters.count];
    int64_t bands = most_bands(context, strips);
    int64_t row_bytes = strips * adapters.rank * sizeof(float);
    int64_t most_rows = WORKSPACE_BYTES / row_bytes - bands * STRIP_COLUMNS;
    if (adapters.rank > RANK_STEP || most_rows <= 0)
        return false;
    int64_t chunk_rows = divide_up(op.rows, divide_up(op.rows, most_rows));
    for (int64_t row = 0; row < op.rows; row += chunk_rows) {
        in.rows = smaller(chunk_rows, op.rows - row);
        in.dy = skip_columns(op.dy, row * op.dy_stride);
        in.adapters.low_rank = skip_columns(adapters.low_rank, row * stacked_rank(adapters));
        in.adapters.d_low_rank = skip_columns(adapters.d_low_rank, row * stacked_rank(adapters));
        launch(context, in);
    }
    return true;
}

bool input_gradients_own(cuda_context *context, const linear_backward &op) {
    using namespace inputs;
    const linear_adapters &adapters = *op.adapters;
    int64_t slices = adapters.count * divide_up(adapters.rank, RANK_STEP);
    unsigned strips = blocks_for(op.inputs, STRIP_COLUMNS);
    bands cut = cut_bands(context, op.rows, strips);
    int64_t adapter_floats = int64_t{adapters.rank} * op.inputs;
    int64_t band_floats = adapters.count * adapter_floats;
    if (slices > MAX_SLICES || cut.count * band_floats * sizeof(float) > WORKSPACE_BYTES)
        return false;

    arguments in = {op, adapters, cut.rows, static_cast<float *>(context->workspace)};
    size_t shared_bytes = STAGES * (PACKS_BYTES + slices * SLICE_BYTES);
    cuda_launch(context, FOR_DTYPE(context, KERNELS)[slices - 1],
                {dim3(strips, cut.count), THREADS, shared_bytes, true}, in);
    partial_sums sums = {};
    for (int i = 0; i < adapters.count; i++)
        sums.items[i] = {.partials = in.d_a + i * adapter_floats,
                         .count = adapter_floats,
                         .stride = band_floats,
                         .terms = static_cast<int>(cut.count),
                         .to = adapters.items[i].d_a};
    add_partials(context, sums, adapters.count);
    return true;
}
