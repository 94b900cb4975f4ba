// Scoring and drawing tokens from logits.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/base/number.h"

// How the tokens of one sequence are drawn.
//
// `top_k` keeps the tokens at least as likely as the k-th. Of those, `top_p` keeps the ones at
// least as likely as the last of the fewest that hold that share of their mass. Of those, `min_p`
// keeps the ones at least that many times as likely as the likeliest. The draw after position p is
// the first kept token, in id order, at which the running mass exceeds random_uniform(key, p) of
// the kept mass. Greedy takes the first of the largest.
struct sampling {
    uint64_t key;
    float inverse_temperature;
    int32_t top_k; // 0 for all
    float top_p, min_p;
    bool32 greedy;
    int32_t zero;
};

// Rows of logits, each standing for the distribution softmax(logits * inverse_temperature).
struct distribution {
    int64_t rows;
    int32_t vocabulary; // any number; the columns from here to `stride` are not part of it
    int64_t stride;
    const float *logits; // [rows, stride]
    float inverse_temperature;
    const struct sampling *sampling; // [rows]; unless it is NULL, each row has its own temperature
};

struct token_score {
    float logprob, entropy;
    float log_sum; // of exp(logits * inverse_temperature)
};

struct score_tokens {
    struct distribution distribution;
    const int32_t *tokens;      // [rows]
    struct token_score *scores; // [rows]
};

// The loss's derivatives by one row's results.
struct token_slope {
    float logprob, entropy;
};

struct score_tokens_backward {
    struct score_tokens forward;
    const struct token_slope *slopes; // [rows]
    void *d_logits;                   // [rows, stride], zero past the vocabulary
};

struct draw {
    int32_t token;
    float logprob; // the bits that score_tokens gives, whichever tokens are kept
};
enum { DRAW_RING = 16 };

// Draws the token that follows position p = positions[r], and readies the row for the next decode:
// tokens[r] = the token, draws[r][p % DRAW_RING] = the draw, positions[r] = p + 1. A row with a
// negative position is left alone. The token is in range even if logits are not finite.
struct sample_tokens {
    struct distribution distribution;     // with `sampling`
    bool any_top_k, any_top_p, any_min_p; // false if no row has that limit, which saves work
    int32_t *positions, *tokens;
    struct draw *draws; // [rows, DRAW_RING]
};
