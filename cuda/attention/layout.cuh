// Where a row's segment, its heads and its cached keys are.
#pragma once

#include "cuda/context.cuh"

// The heads in a row of `qkv` and of its gradient, gates included.
inline __host__ __device__ int qkv_heads(const attention &op) {
    return (op.gated ? 2 : 1) * op.heads + 2 * op.kv_heads;
}

// In elements.
DEVICE int qkv_stride(const attention &op) {
    return qkv_heads(op) * op.head_size;
}

// Which of those a head is. `head` counts through the queries, the keys and the values.
DEVICE int qkv_place(const attention &op, int head) {
    return op.gated ? head + min(head, op.heads) : head;
}

// One head of one row, in an array that has `heads` heads in a row.
template <typename T>
DEVICE T *head_at(const attention &op, const void *array, int heads, int64_t row, int head) {
    return static_cast<T *>(const_cast<void *>(array)) + (row * heads + head) * op.head_size;
}

// A query's gates follow it.
template <typename T>
DEVICE T *qkv_at(const attention &op, const void *qkv, int64_t row, int head) {
    return head_at<T>(op, qkv, qkv_heads(op), row, qkv_place(op, head));
}

// Where a row is in an array of one float for each head of each row, such as `log_sums`.
DEVICE int64_t by_head(const attention &op, int head, int64_t row) {
    return head * op.rows + row;
}

enum cache_half { CACHED_KEYS, CACHED_VALUES };

// A page is [kv_heads, 2, PAGE_TOKENS, head_size].
template <typename T> DEVICE T *cache_at(const attention &op, int page, int kv_head, int half) {
    return static_cast<T *>(op.cache.data) + page * op.cache.page_stride +
           (2 * kv_head + half) * PAGE_TOKENS * op.head_size;
}

DEVICE const int32_t *pages_of(const attention &op, int64_t sequence) {
    return op.cache.table + sequence * op.cache.table_stride;
}

// The index of the last segment for which `key(index)`, which never falls, is at most `value`.
template <typename Key> DEVICE int find_segment(const attention &op, int value, Key key) {
    int low = 0, high = op.segment_count;
    while (high - low > 1) {
        int middle = (low + high) / 2;
        if (key(middle) <= value)
            low = middle;
        else
            high = middle;
    }
    return low;
}

// A grid covers the segments in slots of ROWS rows, with no list from the host: segment i has the
// slots from start / ROWS + i on. That is always enough, and at most one of them is left empty.
template <int ROWS> struct slot {
    int index; // of the segment
    segment own;
    int first; // row, counted within the segment

    static __host__ __device__ unsigned count(const attention &op) {
        return static_cast<unsigned>(op.rows / ROWS + op.segment_count);
    }

    DEVICE slot(const attention &op, int number) {
        index = find_segment(op, number, [&](int i) { return op.segments[i].start / ROWS + i; });
        own = op.segments[index];
        first = (number - own.start / ROWS - index) * ROWS;
    }

    DEVICE bool empty() const {
        return first >= own.length;
    }
};