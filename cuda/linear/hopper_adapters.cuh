// Adapters within the Hopper product, in the one launch.
//
// The first blocks of the grid make `low_rank`, with an adapter's `a` for their weights. They have
// less to read than the others, and so end sooner. Every other block then takes its rows of
// `low_rank` from L2, and adds low_rank * b^T to its sums before it stores them. Blocks start in
// the order of their numbers, so none waits for one that cannot start.
#pragma once

#include "cuda/linear/adapters.cuh"
#include "cuda/linear/hopper.cuh"
#include "cuda/linear/output.cuh"

// `bytes` is a multiple of 16.
DEVICE void bulk_copy(uint32_t to, const void *from, int bytes, uint32_t barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(barrier)
                 : "memory");
}

// For one tile of rows, among the context's counters.
struct low_rank_progress {
    unsigned writers; // warps that have stored their part
    unsigned readers; // blocks that have seen all of those
};

// By a whole warp.
DEVICE void announce_written(low_rank_progress *progress) {
    __syncwarp();
    if (threadIdx.x % WARP == 0)
        asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(&progress->writers)
                     : "memory");
}

// What the writers stored can then be read by this thread's bulk copies.
DEVICE void await_written(const low_rank_progress *progress, unsigned writers) {
    for (unsigned seen = 0; seen < writers;)
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                     : "=r"(seen)
                     : "l"(&progress->writers)
                     : "memory");
    asm volatile("fence.proxy.async.global;" ::: "memory");
}

// The last reader leaves both counts at zero.
DEVICE void announce_seen(low_rank_progress *progress, unsigned readers) {
    if (atomicInc(&progress->readers, readers - 1) == readers - 1)
        progress->writers = 0;
}

// A block's rows of b and then of low_rank, in shared memory as they lie in global memory.
// `update_bytes` is their size.
template <typename T, int COLUMNS> struct update_operands {
    static constexpr int GROUPS = COLUMNS / 8, HALF = GROUPS / 2;
    static constexpr int ARRIVALS = 2 * MAX_LINEAR_ADAPTERS + 1; // at `landed`
    const linear &op;
    const linear_adapters &adapters;
    uint32_t b, landed;
    int first_column;

    DEVICE uint32_t low_rank() const {
        return b + 2 * COLUMNS * adapters.rank;
    }

    DEVICE int output_of(int column) const {
        bool up = activation_is_gated(op.activation) && column >= COLUMNS / 2;
        return first_column + column + (up ? op.outputs / 2 - COLUMNS / 2 : 0);
    }

    // One thread for each `number` fetches what an adapter has in one half of the tile.
    DEVICE void fetch_b(int number) const {
        const linear_adapter &adapter = adapters.items[number / 2];
        int column = number % 2 * (COLUMNS / 2), start = output_of(column);
        int first = max(start, adapter.first), line_bytes = 2 * adapters.rank;
        int lines = min(start + COLUMNS / 2, adapter.first + adapter.outputs) - first;
        if (number / 2 >= adapters.count || lines <= 0) {
            barrier_arrive(landed);
            return;
        }
        barrier_expect(landed, lines * line_bytes);
        bulk_copy(b + (column + first - start) * line_bytes,
                  skip_columns(adapter.b, (first - adapter.first) * adapters.rank),
                  lines * line_bytes, landed);
    }

    DEVICE void fetch_low_rank(int first_row, int rows) const {
        int width = stacked_rank(adapters);
        int bytes = 2 * width * min(rows, static_cast<int>(op.rows) - first_row);
        barrier_expect(landed, bytes);
        bulk_copy(low_rank(), skip_columns(adapters.low_rank, first_row * width), bytes, landed);
    }

    // Lane g gets the number of group g's adapter, or -1.
    DEVICE int find_adapters() const {
        int output = output_of(threadIdx.x % WARP * 8), found = -1;
#pragma unroll
        for (int i = 0; i < MAX_LINEAR_ADAPTERS; i++)
            if (i < adapters.count && covers(adapters.items[i], output))
                found = i;
        return found;
    }

    // For the warp whose 16 rows of the tile start at `row`. Half of the groups at a time fit in
    // its registers. What was not fetched is garbage, and is replaced by zeros.
    DEVICE void add_to(float (&sums)[GROUPS][4], int row, int found) const {
        int lane = threadIdx.x % WARP, line_bytes = 2 * adapters.rank;
        uint32_t left_line =
            low_rank() + (row + lane % 16) * adapters.count * line_bytes + lane / 16 * 16;
        uint32_t right_line = b + lane % 8 * line_bytes + lane / 8 % 2 * 16;
#pragma unroll
        for (int first = 0; first < GROUPS; first += HALF) {
            float updates[HALF][4] = {};
#pragma unroll 1
            for (int byte = 0; byte < line_bytes; byte += 2 * RANK_STEP) {
                bool whole = byte + 2 * RANK_STEP <= line_bytes;
                uint32_t left[4] = {}, right[4];
                int loaded = -1;
#pragma unroll
                for (int i = 0; i < HALF; i++) {
                    if (i % 2 == 0) {
                        int group = first + i + (i + 1 < HALF ? lane / 16 : 0);
                        load_matrices(right, right_line + 8 * group * line_bytes + byte);
                    }
                    int adapter = __shfl_sync(ALL_LANES, found, first + i);
                    if (adapter >= 0 && adapter != loaded) {
                        load_matrices(left, left_line + adapter * line_bytes + byte);
                        loaded = adapter;
                        if (!whole)
                            left[2] = left[3] = 0;
                    }
                    mma<T>(updates[i], left, adapter >= 0 ? right[i % 2 * 2] : 0,
                           adapter >= 0 && whole ? right[i % 2 * 2 + 1] : 0);
                }
            }
#pragma unroll
            for (int i = 0; i < 4 * HALF; i++)
                sums[first + i / 4][i % 4] += updates[i / 4][i % 4];
        }
    }
};
