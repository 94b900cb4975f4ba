// The partitions that a batch of decoded rows needs, as a list that every block makes for itself.
//
// The rows are taken in aligned bundles. Where a row has the same pages for a partition as the row
// before it in its bundle, it has no item for that partition: the earlier row's item serves both.
#pragma once

#include "cuda/attention/layout.cuh"
#include "cuda/attention/partials.cuh"
#include "cuda/ops/block.cuh"

constexpr int MAX_LIST_PARTITIONS = INT16_MAX;

// The widest heads leave little room, where a block has no more than 99 KiB.
constexpr __host__ __device__ int max_list_rows(int head_size) {
    return head_size <= 128 ? 512 : 256;
}

struct work_item {
    int row, rows; // the first, and how many share the partition
    int partition;
};

// In partitions.
struct work_totals {
    int items = 0;
    int seen = 0, most_seen = 0; // by all rows, and by any one, whether they share them or not
};

// In shared memory.
template <int ROWS> struct work_list {
    struct entry {
        int end;        // of the row's items in the list
        int16_t shared; // leading partitions that the row before serves
        int16_t last;   // partition
    } entries[ROWS];
    int scan_partials[WARP], seen_partials[WARP];
    float most_partials[WARP];

    // The whole block calls this.
    DEVICE work_totals fill(const attention &op, const partials &batch, int bundle_rows) {
        scoring rules(op);
        work_totals totals;
        for (int first = 0; first < batch.rows; first += blockDim.x) {
            int index = first + threadIdx.x, row = batch.first_row + index;
            int shared = 0, last = 0, seen = 0;
            if (index < batch.rows) {
                int position = __ldcg(op.positions + row);
                if (index % bundle_rows > 0)
                    shared = shared_partitions(op, rules, row, position);
                last = position / PARTITION_KEYS;
                if (position >= 0)
                    seen = last + 1 - rules.first_tile(position) / PARTITION_TILES;
            }
            scan<int> items = block_scan(seen - shared, scan_partials);
            entries[index] = {totals.items + items.before + seen - shared, int16_t(shared),
                              int16_t(last)};
            totals.items += items.total;
            totals.seen += seen;
            totals.most_seen = max(totals.most_seen, seen);
            __syncthreads();
        }
        if (batch.were_split) {
            totals.seen = block_sum(totals.seen, seen_partials);
            totals.most_seen = static_cast<int>(block_max(totals.most_seen, most_partials));
        }
        return totals;
    }

    DEVICE work_item at(const partials &batch, int number) const {
        int index = 0;
        for (int end = batch.rows - 1; index < end;) {
            int middle = (index + end) / 2;
            if (entries[middle].end <= number)
                index = middle + 1;
            else
                end = middle;
        }
        int partition = entries[index].last - (entries[index].end - 1 - number), rows = 1;
        while (index + rows < batch.rows && entries[index + rows].shared > partition)
            rows++;
        return {batch.first_row + index, rows, partition};
    }

  private:
    // How many partitions `row` and the row before both see whole, in the same pages. Rows that
    // share a page have the same keys before it, so a partition's last page speaks for it.
    static DEVICE int shared_partitions(const attention &op, const scoring &rules, int row,
                                        int position) {
        auto share = [&](int partitions) {
            int tile = partitions * PARTITION_TILES - 1;
            return __ldcg(pages_of(op, row) + tile) == __ldcg(pages_of(op, row - 1) + tile);
        };
        int other = __ldcg(op.positions + row - 1);
        int low = 1, high = min(position, other) / PARTITION_KEYS;
        if (!share(1) || high < 1 || max(position, other) >= rules.window)
            return 0;
        while (low < high) {
            int middle = (low + high + 1) / 2;
            if (share(middle))
                low = middle;
            else
                high = middle - 1;
        }
        return low;
    }
};
