// Where DeltaNet's kernels find their rows, chunks, matrices and states.
#pragma once

#include "cuda/delta/chunk.cuh"

// A call, with the sizes that follow from it.
struct delta_launch : delta {
    delta_columns columns;
    delta_state_layout state;
    delta_scratch parts;
    int group;        // value heads to a key head
    int value_width;  // of all the value heads
    int64_t elements; // of all their matrices

    explicit delta_launch(const struct delta &call)
        : delta(call), columns(delta_columns_of(shape)), state(delta_state_layout_of(shape, 2)),
          parts(delta_scratch_of(shape, rows, 2)), group(shape.value_heads / shape.key_heads),
          value_width(shape.value_heads * shape.value_size),
          elements(int64_t{value_width} * shape.key_size) {
    }

    // Of a value head, in a row of projections.
    DEVICE int query_column(int head) const {
        return head / group * shape.key_size;
    }
    DEVICE int key_column(int head) const {
        return columns.keys + query_column(head);
    }
    DEVICE int value_column(int head) const {
        return columns.values + head * shape.value_size;
    }

    template <typename T> DEVICE const T *projected_row(int64_t row) const {
        return static_cast<const T *>(projected) + row * columns.width;
    }
    template <typename T> __host__ __device__ T *part(int64_t offset) const {
        return reinterpret_cast<T *>(static_cast<char *>(scratch) + offset);
    }
    template <typename T> DEVICE T *mixed_row(int64_t row) const {
        return part<T>(parts.mixed) + row * columns.z;
    }
    // A value head's part of a row of an array like `y`.
    DEVICE int64_t value_offset(int64_t row, int head) const {
        return row * value_width + head * shape.value_size;
    }
    template <typename T> DEVICE token_terms<T> *terms_at(int64_t row, int head) const {
        return part<token_terms<T>>(parts.terms) + row * shape.value_heads + head;
    }

    // The matrices that a segment has after its first `count` rows. Whole chunks of all segments
    // end at least a chunk apart, so each has a place of its own, and whole pages likewise.
    DEVICE char *after_chunks(int64_t offset, int start, int count) const {
        return part<char>(offset) + ((start + count) / SIDE - 1) * elements * 2;
    }
    DEVICE char *fork_at(int start, int count) const {
        return part<char>(parts.forks) + ((start + count) / PAGE_TOKENS - 1) * elements * 4;
    }

    DEVICE char *slot_at(int slot) const {
        return static_cast<char *>(states.data) + slot * states.slot_bytes;
    }
    DEVICE token_gates *kept_gates(char *slot, int head) const {
        return reinterpret_cast<token_gates *>(slot + state.gates) + head * SIDE;
    }
    // The k and v of a token of the newest chunk, from a column of the projections on.
    template <typename T> DEVICE T *kept_row(char *slot, int token, int column) const {
        return reinterpret_cast<T *>(slot + state.chunk) + token * (columns.z - columns.keys) +
               (column - columns.keys);
    }
    template <typename T> DEVICE T *recent_row(char *slot, int position) const {
        return reinterpret_cast<T *>(slot + state.recent) + position % DELTA_RECENT * columns.z;
    }

    // The projections at a position of a segment's sequence. NULL stands for zeros.
    template <typename T> DEVICE const T *input_at(const segment &segment, int position) const {
        if (position >= segment.past)
            return projected_row<T>(segment.start + position - segment.past);
        if (position < 0)
            return nullptr;
        if (states.data)
            return recent_row<T>(slot_at(states.table[segment.source].own), position);
        return projected_row<T>(segment.source + position);
    }

    // Whether a later segment starts from the first `count` rows of this one, which has no past.
    DEVICE bool forks_at(int index, int count) const {
        for (index++; index < segment_count && segments[index].past; index++)
            if (segments[index].past == count)
                return true;
        return false;
    }

    // Chunk i of segment s has the number start / SIDE + s + i. Some numbers have no chunk.
    unsigned chunk_numbers() const {
        return static_cast<unsigned>(rows / SIDE + segment_count);
    }
};

struct chunk_place {
    struct segment segment;
    int index;  // of the segment
    int offset; // of the chunk's first row in it
    int count;  // of its rows; none or fewer if the number has no chunk
    int64_t row;
};

DEVICE chunk_place chunk_find(const delta_launch &call, int number) {
    int low = 0, high = call.segment_count;
    while (high - low > 1) {
        int middle = (low + high) / 2;
        if (call.segments[middle].start / SIDE + middle <= number)
            low = middle;
        else
            high = middle;
    }
    segment found = call.segments[low];
    int offset = (number - found.start / SIDE - low) * SIDE;
    return {found, low, offset, min(SIDE, found.length - offset), found.start + offset};
}

// The convolution for a thread's row of a chunk.
template <typename T> struct row_window {
    const T *inputs[DELTA_TAPS];
    bool present;

    DEVICE row_window(const delta_launch &call, const chunk_place &chunk)
        : present(pack_row() < chunk.count) {
        int oldest = chunk.segment.past + chunk.offset + pack_row() + 1 - DELTA_TAPS;
#pragma unroll
        for (int tap = 0; tap < DELTA_TAPS; tap++)
            inputs[tap] = present ? call.input_at<T>(chunk.segment, oldest + tap) : nullptr;
    }

    DEVICE bool covers(int size) const {
        return present && pack_column() < size;
    }

    // The thread's pack of the head that starts at `first_column`; zeros where it has none.
    DEVICE pack sums(const delta_launch &call, int first_column, int size) const {
        int column = covers(size) ? first_column + pack_column() : 0;
        uint4 window[DELTA_TAPS];
#pragma unroll
        for (int tap = 0; tap < DELTA_TAPS; tap++)
            window[tap] = bits_load(inputs[tap] + column, covers(size) && inputs[tap]);
        return convolve<T>(taps_load<T>(call.taps, column), window);
    }
};

// A warp's squares of one head's matrix in memory. Each square is its lanes' operands in order. An
// fp32 matrix is two planes of them, the high halves and then the low.
struct stored_matrix {
    operand *first;
    int count, plane;

    DEVICE stored_matrix(const delta_shape &shape, char *matrices, int head, int planes) {
        int across = shape.key_size / SIDE, down = shape.value_size / SIDE;
        count = warp_number() < down ? across : 0;
        plane = down * across * WARP;
        first = reinterpret_cast<operand *>(matrices) + head * planes * plane +
                warp_number() * across * WARP + lane_number();
    }

    // Squares past the head's sizes are zeros, and are not stored.
    DEVICE operand load(int index, int half = 0) const {
        return index < count ? first[half * plane + index * WARP] : operand{};
    }
    DEVICE void store(int index, operand bits, int half = 0) const {
        if (index < count)
            first[half * plane + index * WARP] = bits;
    }
    DEVICE square load_whole(int index) const {
        return halves_join(load(index), load(index, 1));
    }
    DEVICE void store_whole(int index, const square &matrix) const {
        store(index, high_halves(matrix));
        store(index, low_halves(matrix), 1);
    }
};

// A warp's part of a matrix, in registers.
struct warp_matrix {
    square squares[HEAD_SQUARES] = {};

    DEVICE void add(const delta_shape &shape, char *matrices, int head) {
        stored_matrix from(shape, matrices, head, 2);
#pragma unroll
        for (int index = 0; index < HEAD_SQUARES; index++) {
            square addend = from.load_whole(index);
            squares[index] = square_of([&](int i) { return squares[index][i] + addend[i]; });
        }
    }
    DEVICE void load(const delta_shape &shape, char *matrices, int head) {
        stored_matrix from(shape, matrices, head, 2);
#pragma unroll
        for (int index = 0; index < HEAD_SQUARES; index++)
            squares[index] = from.load_whole(index);
    }
    DEVICE void store(const delta_shape &shape, char *matrices, int head) const {
        stored_matrix to(shape, matrices, head, 2);
#pragma unroll
        for (int index = 0; index < HEAD_SQUARES; index++)
            to.store_whole(index, squares[index]);
    }
    template <typename T>
    DEVICE void store_rounded(const delta_shape &shape, char *matrices, int head) const {
        stored_matrix to(shape, matrices, head, 1);
#pragma unroll
        for (int index = 0; index < HEAD_SQUARES; index++)
            to.store(index, matrix_round<T>(squares[index]));
    }
};

// What a pass over a chunk reads. `values` are V going forward, and O's gradient going back.
template <typename T> struct chunk_inputs {
    head_tile<T> q, k, values;
    chunk_terms<T> terms;

    DEVICE void fetch(const delta_launch &call, int64_t row, int count, int head, const T *from,
                      int stride) {
        const T *mixed = call.mixed_row<T>(row);
        q.fetch(mixed + call.query_column(head), call.columns.z, count, call.shape.key_size);
        k.fetch(mixed + call.key_column(head), call.columns.z, count, call.shape.key_size);
        values.fetch(from, stride, count, call.shape.value_size);
        terms.fetch(call.terms_at<T>(row, head), call.shape.value_heads, count);
    }
};

constexpr int SCAN_STAGES = 3;

// forward.cu. From the projections to O, which is not yet normed. For backward it also leaves
// `updates` and `matrices` in the scratch.
void delta_scan(cuda_context *context, const delta_launch &call, void *outputs, bool for_backward);

// reverse.cu. From O's gradient, in `outputs`, to `d_matrices`, and to the gradient of
// beta * (V - exp(c) * K S), which it leaves in the values' columns of `d_mixed`.
void delta_scan_back(cuda_context *context, const delta_launch &call);

// gradients.cu. From those to the gradients of the convolution's sums, in `d_mixed`, and of the
// gates.
void delta_chunk_gradients(cuda_context *context, const delta_launch &call,
                           const delta_backward &gradients);
