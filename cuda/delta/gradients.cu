// The gradients of each chunk's q, k, v and gates, side by side, once the scans have left S at its
// start and dS at its end. In the terms of chunk.cuh and reverse.cu:
//
//   A = dO S^T      B = dR S^T      C = U dS^T
//   M = D * dO U^T, for j <= t      N = -beta * D * dR U^T, for j < t
//   dQ = exp(c) * A + M K
//   dK = exp(c[last] - c) * C - exp(c) * beta * B + M^T Q + (N + N^T) K
//
// g[i] is in every exponent that spans token i, and its gradient is the sum of just those terms:
// none is added and then taken away, which would swamp the small gradient of a fast decay.
#include "cuda/delta/layout.cuh"
#include "cuda/ops/columns.cuh"

namespace {

template <typename T> struct alignas(16) small_tile {
    static constexpr int STRIDE = SIDE + PACK;
    T elements[SIDE * STRIDE];
};

// One warp's part of each token's q.A, k.B and k.C, and of the token's share of <S, dS>.
struct alignas(16) token_dots {
    float queries, keys, carried, matrices;
};

template <typename T> struct gradient_memory {
    head_tile<T> q, k, d_outputs, d_errors, updates;
    chunk_terms<T> terms;
    small_tile<T> m, n;
    lower_triangle by_scores; // M * Q K^T
    lower_triangle by_keys;   // N * K K^T / beta
    token_dots dots[HEAD_SQUARES][SIDE];
    float d_log_rates[SIDE], d_step_biases[SIDE];
};

// A warp's 16 key columns of A, B and C, and a square whose trace is its part of <S, dS>.
struct matrix_products {
    square a = {}, b = {}, c = {}, inner = {};
};

// The squares of a rounded matrix that have the warp's key columns. NULL stands for zeros.
struct matrix_columns {
    operand squares[HEAD_SQUARES];

    DEVICE matrix_columns(const delta_shape &shape, const char *matrices, int head) {
        int across = shape.key_size / SIDE, down = shape.value_size / SIDE;
        auto *first = reinterpret_cast<const operand *>(matrices) +
                      (head * down * across + warp_number()) * WARP + lane_number();
#pragma unroll
        for (int i = 0; i < HEAD_SQUARES; i++)
            squares[i] = matrices && i < down && warp_number() < across ? first[i * across * WARP]
                                                                        : operand{};
    }
};

DEVICE const char *matrices_before(const delta_launch &call, const chunk_place &chunk) {
    const segment &segment = chunk.segment;
    if (chunk.offset)
        return call.after_chunks(call.parts.matrices, segment.start, chunk.offset);
    return segment.past ? call.after_chunks(call.parts.matrices, segment.source, segment.past)
                        : nullptr;
}

DEVICE const char *gradients_after(const delta_launch &call, const chunk_place &chunk) {
    if (chunk.count < SIDE)
        return nullptr;
    return call.after_chunks(call.parts.d_matrices, chunk.segment.start, chunk.offset + SIDE);
}

template <typename T>
DEVICE matrix_products products_of(const gradient_memory<T> &memory, const matrix_columns &matrix,
                                   const matrix_columns &gradient) {
    matrix_products sums;
#pragma unroll
    for (int i = 0; i < HEAD_SQUARES; i++) {
        operand before = square_transpose(matrix.squares[i]),
                after = square_transpose(gradient.squares[i]);
        multiply<T>(sums.a, memory.d_outputs.load(i), before);
        multiply<T>(sums.b, memory.d_errors.load(i), before);
        multiply<T>(sums.c, memory.updates.load(i), after);
        multiply<T>(sums.inner, before, after);
    }
    return sums;
}

template <typename T>
DEVICE void dots_store(gradient_memory<T> &memory, const matrix_products &sums) {
    int warp = warp_number();
    square q = square_widen<T>(memory.q.load(warp)), k = square_widen<T>(memory.k.load(warp));
    token_dots rows[2] = {};
#pragma unroll
    for (int i = 0; i < 8; i++) {
        token_dots &dots = rows[i / 2 % 2];
        dots.queries = fmaf(q[i], sums.a[i], dots.queries);
        dots.keys = fmaf(k[i], sums.b[i], dots.keys);
        dots.carried = fmaf(k[i], sums.c[i], dots.carried);
        dots.matrices += square_row(i) == square_column(i) ? sums.inner[i] : 0;
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
        token_dots dots = {warp_sum<4>(rows[half].queries), warp_sum<4>(rows[half].keys),
                           warp_sum<4>(rows[half].carried), warp_sum<4>(rows[half].matrices)};
        if (lane_number() % 4 == 0)
            memory.dots[warp][square_row(2 * half)] = dots;
    }
}

// One warp computes M, and another N.
template <typename T> DEVICE void triangle_store(gradient_memory<T> &memory, bool of_keys) {
    const token_terms<T> *tokens = memory.terms.tokens;
    square decays = decays_between(running_sum(tokens[lane_number() % SIDE].gates.g));
    square products = tiles_multiply(of_keys ? memory.d_errors : memory.d_outputs, memory.updates);
    square scores = tiles_multiply(of_keys ? memory.k : memory.q, memory.k);
    lower_triangle &terms = of_keys ? memory.by_keys : memory.by_scores;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        int t = square_row(i), j = square_column(i);
        products[i] *= !of_keys ? decays[i] : j < t ? -decays[i] : 0;
        terms.rows[t][j] = products[i] * scores[i];
        products[i] *= of_keys ? tokens[t].gates.beta : 1;
    }
    small_tile<T> &tile = of_keys ? memory.n : memory.m;
    square_store(tile.elements, tile.STRIDE, square_round<T>(products));
}

// Adds one value head's part of the warp's columns of dQ and dK.
template <typename T>
DEVICE void query_key_gradients_add(square &d_q, square &d_k, const gradient_memory<T> &memory) {
    constexpr int STRIDE = small_tile<T>::STRIDE;
    operand q = memory.q.load_transposed(warp_number()),
            k = memory.k.load_transposed(warp_number());
    multiply<T>(d_q, square_load(memory.m.elements, STRIDE), k);
    multiply<T>(d_k, square_load_transposed(memory.m.elements, STRIDE), q);
    multiply<T>(d_k, square_load(memory.n.elements, STRIDE), k);
    multiply<T>(d_k, square_load_transposed(memory.n.elements, STRIDE), k);
}

// Of beta and g, for the thread's row of the chunk. Its HEAD_PACKS lanes each take one other token.
template <typename T>
DEVICE token_gates gate_gradients(const gradient_memory<T> &memory, float by_values) {
    int mine = pack_row(), other = threadIdx.x % SIDE;
    const token_terms<T> &token = memory.terms.tokens[other];
    token_dots dots = {};
#pragma unroll
    for (int warp = 0; warp < HEAD_SQUARES; warp++) {
        token_dots part = memory.dots[warp][other];
        dots = {dots.queries + part.queries, dots.keys + part.keys, dots.carried + part.carried,
                dots.matrices + part.matrices};
    }
    float d_g = memory.terms.tokens[SIDE - 1].decay * dots.matrices;
    if (other < mine) {
        d_g += token.carry * dots.carried;
    } else {
        d_g += token.decay * (dots.queries - token.gates.beta * dots.keys);
        for (int j = 0; j < mine; j++)
            d_g += fmaf(token.gates.beta, memory.by_keys.rows[other][j],
                        memory.by_scores.rows[other][j]);
    }
    float d_beta = memory.by_keys.rows[mine][other] - (other == mine ? token.decay * dots.keys : 0);
    return {by_values + warp_sum<SIDE>(d_beta), warp_sum<SIDE>(d_g)};
}

// Where the chunks' sums go: those for `log_rates` and then those for `step_biases`, each
// [chunk numbers, padded heads].
struct gate_sums {
    float *log_rates, *step_biases;
    int width;
};

// From the gradients of beta and g to those of b and a, for one thread of each row.
template <typename T>
DEVICE void gates_backward(const delta_launch &call, gradient_memory<T> &memory, T *d_projected,
                           const chunk_place &chunk, int head, token_gates d) {
    int token = pack_row();
    memory.d_log_rates[token] = memory.d_step_biases[token] = 0;
    if (token >= chunk.count)
        return;
    token_gates gates = memory.terms.tokens[token].gates;
    int64_t start = (chunk.row + token) * call.columns.width + head;
    float step = element_at<T>(call.projected, start + call.columns.a) +
                 element_at<T>(call.step_biases, head);
    float d_a = -d.g * expf(element_at<T>(call.log_rates, head)) * sigmoid(step);
    d_projected[start + call.columns.b] = static_cast<T>(d.beta * gates.beta * (1 - gates.beta));
    d_projected[start + call.columns.a] = static_cast<T>(d_a);
    memory.d_log_rates[token] = d.g * gates.g;
    memory.d_step_biases[token] = d_a;
}

// From the gradient of q, k or v to that of the convolution's sums. The whole warp calls it.
DEVICE pack mix_backward(const pack &sums, pack d, bool unit_length) {
    if (unit_length) {
        pack x = pack_silu(sums);
        float scale = unit_scale(x), along = head_dot(x, d) * scale * scale;
#pragma unroll
        for (int i = 0; i < PACK; i++)
            d[i] = scale * fmaf(-along, x[i], d[i]);
    }
#pragma unroll
    for (int i = 0; i < PACK; i++)
        d[i] *= silu_slope(sums[i]);
    return d;
}

// A block for each key head of each chunk.
template <typename T>
__global__ void __launch_bounds__(TILE_THREADS, 2)
    gradients_kernel(const __grid_constant__ delta_launch call, void *d_projected,
                     gate_sums gate_sums) {
    auto &memory = block_memory<gradient_memory<T>>();
    const delta_shape &shape = call.shape;
    int number = blockIdx.x / shape.key_heads,
        first_head = blockIdx.x % shape.key_heads * call.group;
    chunk_place chunk = chunk_find(call, number);
    if (chunk.count <= 0)
        return;
    const T *mixed = call.mixed_row<T>(chunk.row);
    T *d_mixed = call.part<T>(call.parts.d_mixed) + chunk.row * call.columns.z;
    int own_pack = pack_row() * call.columns.z + pack_column();
    auto finish_head = [&](int column, int size, const pack &d, bool unit_length) {
        row_window<T> window(call, chunk);
        pack d_sums = mix_backward(window.sums(call, column, size), d, unit_length);
        if (window.covers(size))
            bits_store(d_mixed + own_pack + column, pack_round<T>(d_sums));
    };
    memory.q.fetch(mixed + call.query_column(first_head), call.columns.z, chunk.count,
                   shape.key_size);
    memory.k.fetch(mixed + call.key_column(first_head), call.columns.z, chunk.count,
                   shape.key_size);

    square d_q = {}, d_k = {};
    for (int head = first_head; head < first_head + call.group; head++) {
        int64_t offset = call.value_offset(chunk.row, head);
        int column = call.value_column(head);
        memory.d_outputs.fetch(call.part<T>(call.parts.outputs) + offset, call.value_width,
                               chunk.count, shape.value_size);
        memory.updates.fetch(call.part<T>(call.parts.updates) + offset, call.value_width,
                             chunk.count, shape.value_size);
        memory.d_errors.fetch(d_mixed + column, call.columns.z, chunk.count, shape.value_size);
        memory.terms.fetch(call.terms_at<T>(chunk.row, head), shape.value_heads, chunk.count);
        async_commit();
        matrix_columns matrix(shape, matrices_before(call, chunk), head);
        matrix_columns gradient(shape, gradients_after(call, chunk), head);
        async_wait<0>();
        __syncthreads();

        matrix_products sums = products_of(memory, matrix, gradient);
        uint4 v = bits_load(mixed + own_pack + column,
                            pack_row() < chunk.count && pack_column() < shape.value_size);
        dots_store(memory, sums);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const token_terms<T> &token = memory.terms.tokens[square_row(i)];
            d_q[i] = fmaf(token.decay, sums.a[i], d_q[i]);
            d_k[i] += token.carry * sums.c[i] - token.decay * token.gates.beta * sums.b[i];
        }
        if (warp_number() < 2)
            triangle_store(memory, warp_number());
        pack d_v = pack_widen<T>(memory.d_errors.pack_at(pack_row()));
        float by_values = head_dot(d_v, pack_widen<T>(v));
#pragma unroll
        for (float &value : d_v.values)
            value *= memory.terms.tokens[pack_row()].gates.beta;
        finish_head(column, shape.value_size, d_v, false);
        __syncthreads();

        query_key_gradients_add(d_q, d_k, memory);
        token_gates d_gates = gate_gradients(memory, by_values);
        if (pack_column() == 0)
            gates_backward(call, memory, static_cast<T *>(d_projected), chunk, head, d_gates);
        __syncthreads();
        if (warp_number() == 0) {
            bool rates = lane_number() < SIDE;
            float sum = warp_sum<SIDE>(
                (rates ? memory.d_log_rates : memory.d_step_biases)[lane_number() % SIDE]);
            if (lane_number() % SIDE == 0)
                (rates ? gate_sums.log_rates
                       : gate_sums.step_biases)[number * gate_sums.width + head] = sum;
        }
    }

    memory.d_outputs.store(warp_number(), square_round<T>(d_q));
    memory.updates.store(warp_number(), square_round<T>(d_k));
    __syncthreads();
    finish_head(call.query_column(first_head), shape.key_size,
                pack_widen<T>(memory.d_outputs.pack_at(pack_row())), true);
    finish_head(call.key_column(first_head), shape.key_size,
                pack_widen<T>(memory.updates.pack_at(pack_row())), true);

    int padding = shape.value_heads + threadIdx.x % SIDE;
    if (first_head == 0 && pack_row() < chunk.count && padding < gate_sums.width) {
        T *row = static_cast<T *>(d_projected) + (chunk.row + pack_row()) * call.columns.width;
        row[call.columns.b + padding] = row[call.columns.a + padding] = static_cast<T>(0.F);
    }
}

} // namespace

void delta_chunk_gradients(cuda_context *context, const delta_launch &call,
                           const delta_backward &gradients) {
    int numbers = static_cast<int>(call.chunk_numbers()), width = call.columns.a - call.columns.b;
    float *first = call.part<float>(call.parts.d_gates);
    gate_sums sums = {first, first + numbers * width, width};
    context->zero(context, first, int64_t{2} * numbers * width * sizeof(float));
    cuda_launch(
        context, FOR_DTYPE(context, gradients_kernel),
        {call.chunk_numbers() * call.shape.key_heads, TILE_THREADS, sizeof(gradient_memory<bf16>)},
        call, gradients.d_projected, sums);
    if (gradients.d_log_rates)
        columns_add_partials(context, gradients.d_log_rates, sums.log_rates, numbers, width);
    if (gradients.d_step_biases)
        columns_add_partials(context, gradients.d_step_biases, sums.step_biases, numbers, width);
}
