// Takes the gradient of each head's matrix back through its segment's chunks. In the terms of
// chunk.cuh, with R = beta * (V - exp(c) * K S), and dO already divided by sqrt(key_size):
//
//   dU = P^T dO + exp(c[last] - c) * K dS        dR = (I + L)^-T dU
//   dS = exp(c[last]) * dS + Q^T (exp(c) * dO) - K^T (exp(c) * beta * dR)
//
// Segments that have a past go first, since what is left at their starts belongs to the prefix.
#include "cuda/delta/layout.cuh"

namespace {

// Segments [first, first + count), which have a matrix each in the workspace.
struct wave {
    int first, count;
    char *workspace;

    DEVICE char *matrices_of(const delta_launch &call, int index) const {
        return workspace + (index - first) * call.elements * 4;
    }
};

// A block for each value head of each segment of the wave.
template <typename T>
__global__ void __launch_bounds__(TILE_THREADS, 1)
    reverse_kernel(const __grid_constant__ delta_launch call, wave wave, bool followers) {
    auto &stages = block_memory<chunk_inputs<T>[SCAN_STAGES]>();
    const delta_shape &shape = call.shape;
    int index = wave.first + blockIdx.x / shape.value_heads, head = blockIdx.x % shape.value_heads;
    const segment segment = call.segments[index];
    if (followers != (segment.past > 0))
        return;
    auto fetch = [&](int chunk) {
        int64_t row = segment.start + chunk * SIDE;
        if (chunk >= 0)
            stages[chunk % SCAN_STAGES].fetch(
                call, row, segment.length - chunk * SIDE, head,
                call.part<T>(call.parts.outputs) + call.value_offset(row, head), call.value_width);
        async_commit();
    };
    int last = (segment.length - 1) / SIDE, column = warp_number() * SIDE;
    for (int i = 0; i < SCAN_STAGES - 1; i++)
        fetch(last - i);

    warp_matrix gradient;
    for (int chunk = last; chunk >= 0; chunk--) {
        async_wait<SCAN_STAGES - 2>();
        __syncthreads();
        fetch(chunk - (SCAN_STAGES - 1));
        const chunk_inputs<T> &in = stages[chunk % SCAN_STAGES];
        const token_terms<T> *tokens = in.terms.tokens;
        int done = (chunk + 1) * SIDE;
        if (!followers && done % PAGE_TOKENS == 0 && call.forks_at(index, done))
            gradient.add(shape, call.fork_at(segment.start, done), head);
        if (done <= segment.length)
            gradient.store_rounded<T>(
                shape, call.after_chunks(call.parts.d_matrices, segment.start, done), head);

        square read = {};
#pragma unroll
        for (int i = 0; i < HEAD_SQUARES; i++)
            multiply<T>(read, matrix_round<T>(gradient.squares[i]), in.k.load(i));
        operand d_outputs = in.values.load_transposed(warp_number());
        square d_updates =
            square_of([&](int i) { return tokens[square_column(i)].carry * read[i]; });
        multiply<T>(d_updates, d_outputs, square_load_transposed(tokens->scores, in.terms.STRIDE));
        square d_errors = {};
        multiply<T>(d_errors, square_round<T>(d_updates),
                    square_load_transposed(tokens->inverse, in.terms.STRIDE));
        int64_t row = segment.start + chunk * SIDE;
        square_store(call.part<T>(call.parts.d_mixed) + row * call.columns.z +
                         call.value_column(head) + column,
                     call.columns.z, square_transpose(square_round<T>(d_errors)),
                     column < shape.value_size ? segment.length - chunk * SIDE : 0);

        square wide = square_widen<T>(d_outputs);
        operand by_queries = square_round<T>(
            square_of([&](int i) { return tokens[square_column(i)].decay * wide[i]; }));
        operand by_keys = square_round<T>(square_of([&](int i) {
            const token_terms<T> &token = tokens[square_column(i)];
            return -token.decay * token.gates.beta * d_errors[i];
        }));
        float decay = tokens[SIDE - 1].decay;
#pragma unroll
        for (int i = 0; i < HEAD_SQUARES; i++) {
            matrix_advance(gradient.squares[i], decay, by_keys, in.k, i);
            multiply<T>(gradient.squares[i], by_queries, in.q.load_transposed(i));
        }
    }
    if (followers)
        gradient.store(shape, wave.matrices_of(call, index), head);
}

// Whether no earlier segment starts from the same rows.
DEVICE bool first_of_fork(const delta_launch &call, int index) {
    for (int other = index - 1; call.segments[other].past; other--)
        if (call.segments[other].past == call.segments[index].past)
            return false;
    return true;
}

// Adds the wave's gradients to their forks', in the order of the segments. A block for each column
// of squares of each value head.
__global__ void __launch_bounds__(TILE_THREADS)
    gather_kernel(const __grid_constant__ delta_launch call, wave wave) {
    int head = blockIdx.x, column = blockIdx.y;
    for (int index = wave.first; index < wave.first + wave.count; index++) {
        const segment segment = call.segments[index];
        if (!segment.past)
            continue;
        stored_matrix fork(call.shape, call.fork_at(segment.source, segment.past), head, 2);
        square own =
            stored_matrix(call.shape, wave.matrices_of(call, index), head, 2).load_whole(column);
        square sum = first_of_fork(call, index) ? square{} : fork.load_whole(column);
        fork.store_whole(column, square_of([&](int i) { return sum[i] + own[i]; }));
    }
}

} // namespace

void delta_scan_back(cuda_context *context, const delta_launch &call) {
    unsigned heads = call.shape.value_heads;
    auto scan = [&](wave wave, bool followers) {
        cuda_launch(context, FOR_DTYPE(context, reverse_kernel),
                    {wave.count * heads, TILE_THREADS, SCAN_STAGES * sizeof(chunk_inputs<bf16>)},
                    call, wave, followers);
    };
    int64_t room = WORKSPACE_BYTES / (call.elements * 4);
    for (int first = 0; first < call.segment_count;) {
        if (!call.host_segments[first].past) {
            first++;
            continue;
        }
        wave wave = {first, static_cast<int>(smaller(room, call.segment_count - first)),
                     static_cast<char *>(context->workspace)};
        scan(wave, true);
        cuda_launch(context, gather_kernel, {dim3(heads, HEAD_SQUARES), TILE_THREADS}, call, wave);
        first += wave.count;
    }
    scan({0, call.segment_count}, false);
}
