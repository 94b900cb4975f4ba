// DeltaNet for training and prefill: all chunks' terms side by side, then each segment's chunks in
// order, then the gated norm.
#include "cuda/delta/layout.cuh"
#include "cuda/table.cuh"

namespace {

constexpr int TERM_WARPS = 4; // value heads whose terms a block computes at once

template <typename T> struct prepare_memory {
    head_tile<T> q, k;
    chunk_terms<T> terms[TERM_WARPS];
    lower_triangle lower[TERM_WARPS];
};

// A block for each key head of each chunk.
template <typename T>
__global__ void __launch_bounds__(TILE_THREADS, 4)
    prepare_kernel(const __grid_constant__ delta_launch call) {
    auto &memory = block_memory<prepare_memory<T>>();
    const delta_shape &shape = call.shape;
    chunk_place chunk = chunk_find(call, blockIdx.x / shape.key_heads);
    if (chunk.count <= 0)
        return;
    int first_head = blockIdx.x % shape.key_heads * call.group;
    row_window<T> window(call, chunk);
    auto mix_head = [&](int column, int size, bool unit_length) {
        uint4 bits = mix<T>(window.sums(call, column, size), unit_length);
        if (window.covers(size))
            bits_store(call.mixed_row<T>(chunk.row + pack_row()) + column + pack_column(), bits);
        return bits;
    };
    memory.q.pack_at(pack_row()) = mix_head(call.query_column(first_head), shape.key_size, true);
    memory.k.pack_at(pack_row()) = mix_head(call.key_column(first_head), shape.key_size, true);
    for (int head = first_head; head < first_head + call.group; head++)
        mix_head(call.value_column(head), shape.value_size, false);
    __syncthreads();

    int warp = warp_number(), token = lane_number() % SIDE;
    if (warp >= TERM_WARPS)
        return;
    for (int head = first_head + warp; head < first_head + call.group; head += TERM_WARPS) {
        token_gates gates = {};
        if (token < chunk.count)
            gates = gates_of<T>(call, call.columns, chunk.row + token, head);
        terms_compute(memory.terms[warp], memory.lower[warp], memory.q, memory.k, gates);
        if (lane_number() < chunk.count)
            *call.terms_at<T>(chunk.row + token, head) = memory.terms[warp].tokens[token];
        __syncwarp();
    }
}

// Without states, segments that have a past wait for those that have none.
enum class scanned { ALL, LEADERS, FOLLOWERS };

// Stores the matrix that a segment has after `done` rows, which end a page, wherever it is wanted.
DEVICE void leave_page(const delta_launch &call, const warp_matrix &matrix, int index,
                       const segment &segment, int done, int head) {
    if (call.states.data) {
        for (const state_snapshot &snapshot : call.states.table[segment.source].snapshots)
            if (snapshot.position == segment.past + done)
                matrix.store(call.shape, call.slot_at(snapshot.slot), head);
    } else if (!segment.past && call.forks_at(index, done)) {
        matrix.store(call.shape, call.fork_at(segment.start, done), head);
    }
}

// A block for each value head of each segment.
template <typename T>
__global__ void __launch_bounds__(TILE_THREADS, 1)
    scan_kernel(const __grid_constant__ delta_launch call, scanned which, void *outputs,
                bool for_backward) {
    auto &stages = block_memory<chunk_inputs<T>[SCAN_STAGES]>();
    const delta_shape &shape = call.shape;
    int index = blockIdx.x / shape.value_heads, head = blockIdx.x % shape.value_heads;
    const segment segment = call.segments[index];
    if (which == (segment.past ? scanned::LEADERS : scanned::FOLLOWERS))
        return;
    auto fetch = [&](int chunk) {
        int64_t row = segment.start + chunk * SIDE;
        int count = segment.length - chunk * SIDE;
        if (count > 0)
            stages[chunk % SCAN_STAGES].fetch(call, row, count, head,
                                              call.mixed_row<T>(row) + call.value_column(head),
                                              call.columns.z);
        async_commit();
    };
    for (int chunk = 0; chunk < SCAN_STAGES - 1; chunk++)
        fetch(chunk);

    char *own = call.states.data ? call.slot_at(call.states.table[segment.source].own) : nullptr;
    warp_matrix matrix;
    if (segment.past)
        matrix.load(shape, own ? own : call.fork_at(segment.source, segment.past), head);
    int column = warp_number() * SIDE;

    for (int chunk = 0; chunk * SIDE < segment.length; chunk++) {
        async_wait<SCAN_STAGES - 2>();
        __syncthreads();
        fetch(chunk + SCAN_STAGES - 1);
        const chunk_inputs<T> &in = stages[chunk % SCAN_STAGES];
        matrix_reads reads;
#pragma unroll
        for (int i = 0; i < HEAD_SQUARES; i++)
            reads.add(matrix_round<T>(matrix.squares[i]), in.q, in.k, i);
        square updates = chunk_updates(in.terms, chunk_errors(in.terms, in.values, reads.keys));
        int64_t corner = call.value_offset(segment.start + chunk * SIDE, head) + column;
        int rows = column < shape.value_size ? segment.length - chunk * SIDE : 0;
        square_store(static_cast<T *>(outputs) + corner, call.value_width,
                     chunk_outputs(in.terms, reads.queries, updates, output_scale(shape)), rows);
        if (for_backward)
            square_store(call.part<T>(call.parts.updates) + corner, call.value_width,
                         square_transpose(square_round<T>(updates)), rows);

        int done = (chunk + 1) * SIDE;
        if (done > segment.length)
            break;
        operand carried = chunk_carried(in.terms, updates);
        float decay = in.terms.tokens[SIDE - 1].decay;
#pragma unroll
        for (int i = 0; i < HEAD_SQUARES; i++)
            matrix_advance(matrix.squares[i], decay, carried, in.k, i);
        if (for_backward)
            matrix.store_rounded<T>(
                shape, call.after_chunks(call.parts.matrices, segment.start, done), head);
        if ((segment.past + done) % PAGE_TOKENS == 0)
            leave_page(call, matrix, index, segment, done, head);
    }
    if (own)
        matrix.store(shape, own, head);
}

// The rest of each state. A thread for each pack of q, k and v, and a row of blocks for each
// segment.
template <typename T> __global__ void keep_kernel(const __grid_constant__ delta_launch call) {
    const segment segment = call.segments[blockIdx.x];
    const sequence_slots &slots = call.states.table[segment.source];
    int thread = blockIdx.y * blockDim.x + threadIdx.x, column = thread * PACK;
    int end = segment.past + segment.length, count = end % SIDE;
    int64_t chunk_row = segment.start + segment.length - count;
    char *own = call.slot_at(slots.own);
    if (column >= call.columns.z)
        return;
    auto keep_recent = [&](char *slot, int before) {
        for (int position = max(segment.past, before - DELTA_RECENT); position < before; position++)
            bits_store(call.recent_row<T>(slot, position) + column,
                       bits_load(call.input_at<T>(segment, position) + column));
    };
    keep_recent(own, end);
    for (const state_snapshot &snapshot : slots.snapshots)
        if (snapshot.position > segment.past && snapshot.position <= end)
            keep_recent(call.slot_at(snapshot.slot), snapshot.position);
    for (int token = 0; token < count; token++) {
        if (column >= call.columns.keys)
            bits_store(call.kept_row<T>(own, token, column),
                       bits_load(call.mixed_row<T>(chunk_row + token) + column));
        if (thread < call.shape.value_heads)
            call.kept_gates(own, thread)[token] =
                call.terms_at<T>(chunk_row + token, thread)->gates;
    }
}

// From O to y, in place. HEAD_PACKS threads for each value head of each row.
template <typename T>
__global__ void __launch_bounds__(TILE_THREADS)
    norm_kernel(const __grid_constant__ delta_launch call) {
    const delta_shape &shape = call.shape;
    int64_t item = int64_t{blockIdx.x} * SIDE + pack_row(), row = item / shape.value_heads;
    int column =
        static_cast<int>(item - row * shape.value_heads) * shape.value_size + pack_column();
    bool valid = row < call.rows && pack_column() < shape.value_size;
    T *y = static_cast<T *>(call.y) + row * call.value_width + column;
    uint4 bits =
        gated_norm<T>(call, bits_load(y, valid),
                      bits_load(call.projected_row<T>(row) + call.columns.z + column, valid),
                      bits_load(static_cast<const T *>(call.norm) + pack_column(), valid));
    if (valid)
        bits_store(y, bits);
}

} // namespace

void delta_scan(cuda_context *context, const delta_launch &call, void *outputs, bool for_backward) {
    cuda_launch(
        context, FOR_DTYPE(context, prepare_kernel),
        {call.chunk_numbers() * call.shape.key_heads, TILE_THREADS, sizeof(prepare_memory<bf16>)},
        call);
    launch_shape shape = {static_cast<unsigned>(call.segment_count * call.shape.value_heads),
                          TILE_THREADS, SCAN_STAGES * sizeof(chunk_inputs<bf16>)};
    auto kernel = FOR_DTYPE(context, scan_kernel);
    bool forked = false;
    for (int i = 0; i < call.segment_count; i++)
        forked |= call.host_segments[i].past && !call.states.data;
    cuda_launch(context, kernel, shape, call, forked ? scanned::LEADERS : scanned::ALL, outputs,
                for_backward);
    if (forked)
        cuda_launch(context, kernel, shape, call, scanned::FOLLOWERS, outputs, for_backward);
}

void cuda_delta(backend *base, const struct delta *arguments) {
    cuda_context *context = cuda_of(base);
    delta_launch call(*arguments);
    if (call.rows == 0)
        return;
    delta_scan(context, call, call.y, false);
    if (call.states.data)
        cuda_launch(context, FOR_DTYPE(context, keep_kernel),
                    {dim3(call.segment_count, blocks_for(call.columns.z, TILE_THREADS * PACK)),
                     TILE_THREADS},
                    call);
    cuda_launch(context, FOR_DTYPE(context, norm_kernel),
                {blocks_for(call.rows * call.shape.value_heads, SIDE), TILE_THREADS}, call);
}
