// The delta rule over one chunk of one value head: the arithmetic that decoding, prefill and
// training share. With S the matrix at the chunk's start, and c the running sum of g within it,
//
//   D[t][j] = exp(c[t] - c[j])      L = beta * D * K K^T, for j < t      P = D * Q K^T, for j <= t
//   U = (I + L)^-1 (beta * (V - exp(c) * K S))
//   O = (exp(c) * Q S + P U) / sqrt(key_size)
//   S = exp(c[last]) * S + K^T (exp(c[last] - c) * U)
//
// A warp owns 16 of the value columns. It holds S and U transposed, with a row for each column.
#pragma once

#include "cuda/delta/token.cuh"

// One token's part of what does not depend on S.
template <typename T> struct alignas(16) token_terms {
    T inverse[SIDE]; // its row of (I + L)^-1
    T scores[SIDE];  // and of P
    token_gates gates;
    float decay; // exp(c)
    float carry; // exp(c[last] - c)
};
static_assert(sizeof(token_terms<bf16>) == DELTA_TERM_BYTES);

template <typename T> struct chunk_terms {
    static constexpr int STRIDE = DELTA_TERM_BYTES / sizeof(T), PACKS = DELTA_TERM_BYTES / 16;
    token_terms<T> tokens[SIDE];

    // The whole block starts to fill it, with zeros past `count`.
    DEVICE void fetch(const token_terms<T> *from, int stride, int count) {
        int row = threadIdx.x / PACKS, pack = threadIdx.x % PACKS;
        if (row < SIDE)
            async_copy(shared_address(&tokens[row]) + 16 * pack,
                       reinterpret_cast<const uint4 *>(from + (row < count ? row * stride : 0)) +
                           pack,
                       row < count);
    }
};

// Lane t and lane 16 + t give g[t], and get c[t].
DEVICE float running_sum(float g) {
#pragma unroll
    for (int distance = 1; distance < SIDE; distance *= 2) {
        float earlier = __shfl_up_sync(ALL_LANES, g, distance, SIDE);
        if (lane_number() % SIDE >= distance)
            g += earlier;
    }
    return g;
}

// D, with zeros above the diagonal.
DEVICE square decays_between(float c) {
    return square_of([&](int i) {
        int t = square_row(i), j = square_column(i);
        float gap = __shfl_sync(ALL_LANES, c, t) - __shfl_sync(ALL_LANES, c, j);
        return j <= t ? __expf(gap) : 0;
    });
}

struct alignas(16) lower_triangle {
    float rows[SIDE][SIDE + 4];
};

// For one warp. Lanes t and 16 + t give token t's gates, which are zeros past the chunk's end.
template <typename T>
DEVICE void terms_compute(chunk_terms<T> &terms, lower_triangle &lower, const head_tile<T> &q,
                          const head_tile<T> &k, token_gates gates) {
    int token = lane_number() % SIDE;
    float c = running_sum(gates.g), last = __shfl_sync(ALL_LANES, c, SIDE - 1);
    square decays = decays_between(c), keys = tiles_multiply(k, k), scores = tiles_multiply(q, k);
#pragma unroll
    for (int i = 0; i < 8; i++) {
        float beta = __shfl_sync(ALL_LANES, gates.beta, square_row(i));
        lower.rows[square_row(i)][square_column(i)] = beta * decays[i] * keys[i];
        scores[i] = square_column(i) <= square_row(i) ? decays[i] * scores[i] : 0;
    }
    square_store(terms.tokens[0].scores, terms.STRIDE, square_round<T>(scores));
    __syncwarp();
    if (lane_number() < SIDE) {
        float column[SIDE]; // of the inverse, by forward substitution
#pragma unroll
        for (int t = 0; t < SIDE; t++) {
            column[t] = t == token;
#pragma unroll
            for (int j = 0; j < t; j++)
                column[t] = fmaf(-lower.rows[t][j], column[j], column[t]);
        }
#pragma unroll
        for (int t = 0; t < SIDE; t++)
            terms.tokens[t].inverse[token] = static_cast<T>(column[t]);
        terms.tokens[token].gates = gates;
        terms.tokens[token].decay = __expf(c);
        terms.tokens[token].carry = __expf(last - c);
    }
    __syncwarp();
}

// In bf16 a matrix is rounded by its bits, with ties away from zero. Then the rounded value and the
// low 16 bits together give back the fp32 one, and decoding reads only the first.
DEVICE uint32_t high_halves(float first, float second) {
    return __byte_perm(__float_as_uint(first) + 0x8000, __float_as_uint(second) + 0x8000, 0x7632);
}

DEVICE operand high_halves(const square &s) {
    return {high_halves(s[0], s[1]), high_halves(s[2], s[3]), high_halves(s[4], s[5]),
            high_halves(s[6], s[7])};
}

DEVICE operand low_halves(const square &s) {
    auto pair = [&](int i) {
        return __byte_perm(__float_as_uint(s[i]), __float_as_uint(s[i + 1]), 0x5410);
    };
    return {pair(0), pair(2), pair(4), pair(6)};
}

DEVICE square halves_join(operand high, operand low) {
    const uint32_t highs[4] = {high.x, high.y, high.z, high.w};
    const uint32_t lows[4] = {low.x, low.y, low.z, low.w};
    return square_of([&](int i) {
        uint32_t bits = __byte_perm(lows[i / 2], highs[i / 2], i % 2 ? 0x7632 : 0x5410);
        return __uint_as_float(bits - ((bits & 0x8000) << 1));
    });
}

template <typename T> DEVICE operand matrix_round(const square &s) {
    return is_bf16<T> ? high_halves(s) : square_round<T>(s);
}

// K S, transposed, and Q S. The caller adds each square of S in rising order.
struct matrix_reads {
    square keys = {}, queries = {};

    template <typename T>
    DEVICE void add(operand matrix, const head_tile<T> &q, const head_tile<T> &k, int index) {
        multiply<T>(keys, matrix, k.load(index));
        multiply<T>(queries, q.load(index), matrix);
    }
};

// V - exp(c) * K S, transposed.
template <typename T>
DEVICE square chunk_errors(const chunk_terms<T> &terms, const head_tile<T> &v, const square &read) {
    square values = square_widen<T>(v.load_transposed(warp_number()));
    return square_of(
        [&](int i) { return fmaf(-terms.tokens[square_column(i)].decay, read[i], values[i]); });
}

// U, transposed.
template <typename T>
DEVICE square chunk_updates(const chunk_terms<T> &terms, const square &errors) {
    square scaled =
        square_of([&](int i) { return terms.tokens[square_column(i)].gates.beta * errors[i]; });
    square updates = {};
    multiply<T>(updates, square_round<T>(scaled),
                square_load(terms.tokens[0].inverse, terms.STRIDE));
    return updates;
}

DEVICE float output_scale(const delta_shape &shape) {
    return rsqrtf(static_cast<float>(shape.key_size));
}

// O.
template <typename T>
DEVICE operand chunk_outputs(const chunk_terms<T> &terms, const square &read, const square &updates,
                             float scale) {
    square outputs = square_of([&](int i) { return terms.tokens[square_row(i)].decay * read[i]; });
    multiply<T>(outputs, square_load(terms.tokens[0].scores, terms.STRIDE),
                square_round<T>(updates));
    return square_round<T>(square_of([&](int i) { return outputs[i] * scale; }));
}

// exp(c[last] - c) * U, transposed.
template <typename T>
DEVICE operand chunk_carried(const chunk_terms<T> &terms, const square &updates) {
    return square_round<T>(
        square_of([&](int i) { return terms.tokens[square_column(i)].carry * updates[i]; }));
}

// Takes one square of S past a whole chunk, whose last `decay` is given.
template <typename T>
DEVICE void matrix_advance(square &matrix, float decay, operand carried, const head_tile<T> &k,
                           int index) {
    matrix = square_of([&](int i) { return decay * matrix[i]; });
    multiply<T>(matrix, carried, k.load_transposed(index));
}
