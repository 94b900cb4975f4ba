// Scoring and sampling from logits. With z = logits * inverse_temperature:
//
//   log p = z - log_sum, where log_sum = log(sum(exp(z)))      entropy = -sum(p log p)
//   d log p[token] / dz = onehot(token) - p                    d entropy / dz = -p (log p +
//   entropy)
#include <float.h>

#include "common/base/random.h"
#include "common/cpu/kernels/kernels.h"

// Sums over a vocabulary are made in fp32 within a chunk, and in fp64 across chunks.
enum { CHUNK = 256 };

// One row of a distribution. Its weights are exp(z - largest z).
struct softmax {
    const float *logits;
    int count;
    float inverse_temperature;
    float largest;     // of the logits
    float log_weights; // the log of their sum
    float entropy;
};

// Past the vocabulary, logits are minus infinity.
INLINE floats logits_at(const float *logits, int count, int i) {
    floats x = load_floats(logits + i);
    return i + LANES <= count ? x : choose(count_from(i) < count, x, splat(-INFINITY));
}

// The log of the weights: kept finite, so that a weight of zero times it is zero.
INLINE floats log_weights_at(const struct softmax *row, int i) {
    floats x = logits_at(row->logits, row->count, i);
    return maximum(splat(-FLT_MAX), (x - row->largest) * row->inverse_temperature);
}

static float inverse_temperature_of(const struct distribution *distribution, int64_t row) {
    return distribution->sampling ? distribution->sampling[row].inverse_temperature
                                  : distribution->inverse_temperature;
}

// Also stores the weights, unless `weights` is NULL.
static struct softmax softmax_of(const struct distribution *distribution, int64_t index,
                                 float *weights) {
    struct softmax row = {.logits = distribution->logits + index * distribution->stride,
                          .count = distribution->vocabulary,
                          .inverse_temperature = inverse_temperature_of(distribution, index)};
    floats largest = splat(-INFINITY);
    for (int i = 0; i < row.count; i += LANES)
        largest = maximum(logits_at(row.logits, row.count, i), largest);
    row.largest = largest_lane(largest);

    double total = 0, total_logs = 0;
    for (int start = 0; start < row.count; start += CHUNK) {
        floats sum = {0}, logs = {0};
        for (int i = start; i < smaller(start + CHUNK, row.count); i += LANES) {
            floats log_weight = log_weights_at(&row, i), weight = exponential(log_weight);
            sum += weight;
            logs = multiply_add(weight, log_weight, logs);
            if (weights)
                store_floats(weights + i, weight);
        }
        total += sum_of_lanes(sum);
        total_logs += sum_of_lanes(logs);
    }
    row.log_weights = (float)log(total);
    row.entropy = (float)(log(total) - total_logs / total);
    return row;
}

static float logprob_of(const struct softmax *row, int32_t token) {
    return (row->logits[token] - row->largest) * row->inverse_temperature - row->log_weights;
}

static void score_task(const struct task *task) {
    const struct score_tokens *op = task->arguments;
    for (int64_t r = task->first; r < task->end; r++) {
        struct softmax row = softmax_of(&op->distribution, r, NULL);
        op->scores[r] = (struct token_score){.logprob = logprob_of(&row, op->tokens[r]),
                                             .entropy = row.entropy,
                                             .log_sum = row.largest * row.inverse_temperature +
                                                        row.log_weights};
    }
}

static void score_tokens(struct backend *backend, const struct score_tokens *op) {
    for_rows(backend, score_task, op, op->distribution.rows, op->distribution.vocabulary);
}

static void score_backward_task(const struct task *task) {
    const struct score_tokens_backward op = *(const struct score_tokens_backward *)task->arguments;
    const struct distribution d = op.forward.distribution;
    for (int64_t r = task->first; r < task->end; r++) {
        float inverse_temperature = inverse_temperature_of(&d, r);
        struct token_score score = op.forward.scores[r];
        struct token_slope slope = op.slopes[r];
        int32_t token = op.forward.tokens[r];
        for (int i = 0; i < d.stride; i += LANES) {
            floats z = logits_at(d.logits + r * d.stride, d.vocabulary, i) * inverse_temperature;
            floats log_p = maximum(splat(-FLT_MAX), z - score.log_sum), p = exponential(log_p);
            floats onehot = choose(count_from(i) == token, splat(1), splat(0));
            floats dz =
                slope.logprob * (onehot - p) - slope.entropy * (p * (log_p + score.entropy));
            store(op.d_logits, task->dtype, r * d.stride + i,
                  choose(count_from(i) < d.vocabulary, dz * inverse_temperature, splat(0)));
        }
    }
}

static void score_tokens_backward(struct backend *backend, const struct score_tokens_backward *op) {
    const struct distribution *distribution = &op->forward.distribution;
    for_rows(backend, score_backward_task, op, distribution->rows, distribution->stride);
}

// Of the tokens in one chunk whose logits are at least `floor`: the sum of their weights, or with
// no `weights` their number.
static float chunk_mass(const struct softmax *row, const float *weights, float floor, int start) {
    floats sum = {0};
    for (int i = start; i < smaller(start + CHUNK, row->count); i += LANES)
        sum += choose(logits_at(row->logits, row->count, i) >= floor,
                      weights ? load_floats(weights + i) : splat(1), splat(0));
    return sum_of_lanes(sum);
}

static double mass(const struct softmax *row, const float *weights, float floor) {
    double total = 0;
    for (int start = 0; start < row->count; start += CHUNK)
        total += chunk_mass(row, weights, floor, start);
    return total;
}

// Floats in their order, numbered from the most negative.
static float float_numbered(uint32_t number) {
    uint32_t bits = number >> 31 ? number & 0x7fffffff : ~number;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// The highest floor that keeps a mass of `wanted`, found bit by bit, with no sorting.
static float highest_floor(const struct softmax *row, const float *weights, double wanted) {
    uint32_t number = 0;
    for (uint32_t bit = 1U << 31; bit; bit >>= 1) {
        float floor = float_numbered(number | bit);
        if (floor <= row->largest && mass(row, weights, floor) >= wanted)
            number |= bit;
    }
    return fmaxf(float_numbered(number), -INFINITY); // the lowest numbers are NaNs
}

static int32_t first_largest(const struct softmax *row) {
    for (int32_t token = 0; token < row->count; token++)
        if (row->logits[token] == row->largest)
            return token;
    return 0;
}

static int32_t draw_token(struct sampling sampling, const struct softmax *row, const float *weights,
                          float uniform) {
    float floor = -INFINITY;
    if (sampling.top_k > 0 && sampling.top_k < row->count)
        floor = highest_floor(row, NULL, sampling.top_k);
    if (sampling.top_p < 1)
        floor =
            fmaxf(floor, highest_floor(row, weights, sampling.top_p * mass(row, weights, floor)));
    if (sampling.min_p > 0)
        floor = fmaxf(floor, row->largest + logf(sampling.min_p) / row->inverse_temperature);

    double target = uniform * mass(row, weights, floor), running = 0;
    for (int start = 0; start < row->count; start += CHUNK) {
        double after = running + chunk_mass(row, weights, floor, start);
        // If rounding leaves the chunk's tokens just short of its sum, the last of them is drawn.
        int32_t token = -1;
        for (int i = start;
             after > target && running <= target && i < row->count && i < start + CHUNK; i++) {
            if (row->logits[i] >= floor && weights[i] > 0) {
                running += weights[i];
                token = i;
            }
        }
        if (token >= 0)
            return token;
        running = after;
    }
    return first_largest(row); // the logits are not finite
}

static void sample_task(const struct task *task) {
    const struct sample_tokens *op = task->arguments;
    int64_t bytes = round_up(op->distribution.vocabulary, LANES) * (int64_t)sizeof(float);
    float *weights = bytes <= TASK_SCRATCH_BYTES ? task->scratch : memory_new(bytes, 1);
    for (int64_t r = task->first; r < task->end; r++) {
        int32_t position = op->positions[r];
        if (position < 0)
            continue;
        struct softmax row = softmax_of(&op->distribution, r, weights);
        struct sampling sampling = op->distribution.sampling[r];
        int32_t token = sampling.greedy ? first_largest(&row)
                                        : draw_token(sampling, &row, weights,
                                                     random_uniform(sampling.key, position));
        op->tokens[r] = token;
        op->draws[r * DRAW_RING + position % DRAW_RING] =
            (struct draw){token, logprob_of(&row, token)};
        op->positions[r] = position + 1;
    }
    if (weights != task->scratch)
        free(weights);
}

static void sample_tokens(struct backend *backend, const struct sample_tokens *op) {
    for_rows(backend, sample_task, op, op->distribution.rows, op->distribution.vocabulary);
}

void AT_LEVEL(install_tokens)(struct backend *backend) {
    backend->score_tokens = score_tokens;
    backend->score_tokens_backward = score_tokens_backward;
    backend->sample_tokens = sample_tokens;
}
