// The items of fused_hopper.cu, and the order in which their terms are added.
//
// An item is up to 128 keys that one segment sees, and one head of its queries. It gives a term to
// the gradient of each tile of those queries, and then one to that of each tile of its keys and
// values. A term's *turn* is its place among those of its tile. Turns rise with the items' numbers,
// and items start in that order, so an item waits only for one that is running.
//
// Items go segment by segment and head by head, so that the sums in use fit in the L2 cache. Within
// a head they go from the last keys to the first, and each takes its queries from the first on. An
// item is then two tiles behind the one before it from the start, and seldom waits. But the longest
// items come last, so the launch's last few heads, its *tail*, go the other way, side by side.
#pragma once

#include "cuda/attention/layout.cuh"
#include "cuda/attention/tile.cuh"

constexpr int ITEM_KEYS = 2 * TILE;

inline __host__ __device__ int key_blocks(int keys) {
    return (keys + ITEM_KEYS - 1) / ITEM_KEYS;
}

// A segment's prefix and its own keys are cut apart. One with no rows sees neither.
inline __host__ __device__ int key_blocks(const segment &of) {
    return of.length > 0 ? key_blocks(of.past) + key_blocks(of.length) : 0;
}

struct fused_item {
    int head;
    int key_row, keys;
    int query_row, queries; // all that see a key; none means that no item follows
    int distance;           // from the first key to the first query
    int in_tail;
    int block;        // of keys, among those that the segment sees
    int first_turn;   // at the first tile of queries, outside the tail
    int key_turns[2]; // for each tile of keys

    DEVICE int steps() const {
        return (queries + TILE - 1) / TILE;
    }

    // The tile of queries that a step takes.
    DEVICE int tile(int step) const {
        return in_tail ? steps() - 1 - step : step;
    }

    DEVICE int query_turn(int tile) const {
        return in_tail ? block : first_turn + tile / 2;
    }
};

// Finds items by their numbers, which must rise.
struct item_cursor {
    int index = 0;  // of the segment
    int before = 0; // items

    DEVICE fused_item find(const attention &op, int tail_heads, int number) {
        for (; index < op.segment_count; index++) {
            int items = key_blocks(op.segments[index]) * op.heads;
            if (number < before + items)
                return within(op, index + 1 == op.segment_count ? tail_heads : 0, number - before);
            before += items;
        }
        return {};
    }

  private:
    DEVICE fused_item within(const attention &op, int tail_heads, int number) const {
        segment own = op.segments[index];
        int blocks = key_blocks(own), into_tail = number - (op.heads - tail_heads) * blocks;
        fused_item item = {};
        item.in_tail = into_tail >= 0;
        item.head = item.in_tail ? op.heads - tail_heads + into_tail % tail_heads : number / blocks;
        item.block = item.in_tail ? into_tail / tail_heads : blocks - 1 - number % blocks;

        int group = op.heads / op.kv_heads, shared_blocks = key_blocks(own.past);
        item.key_turns[0] = item.key_turns[1] = item.head % group;
        if (item.block >= shared_blocks) {
            int first = (item.block - shared_blocks) * ITEM_KEYS;
            item.key_row = item.query_row = own.start + first;
            item.keys = item.queries = own.length - first;
            return item;
        }
        int position = item.block * ITEM_KEYS;
        item.key_row = own.source + position;
        item.query_row = own.start;
        item.queries = own.length;
        item.keys = item.distance = own.past - position;
        item.first_turn = shared_blocks - item.block;
        // The prefix's owner comes first, and then the segments in between that share the tile.
        for (int earlier = index - 1, past = 1; past > 0; earlier--) {
            past = op.segments[earlier].past;
            if (op.segments[earlier].length == 0)
                continue;
            item.key_turns[0] += past == 0 || past > position ? group : 0;
            item.key_turns[1] += past == 0 || past > position + TILE ? group : 0;
        }
        return item;
    }
};
