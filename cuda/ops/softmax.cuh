// The one reduction of a row of logits, which gives scoring and sampling the same bits.
//
// A row is cut into chunks at fixed places. A block summarizes each, and the summaries are merged
// in a fixed order, so two rows fill the device as well as two thousand do.
#pragma once

#include "cuda/context.cuh"
#include "cuda/ops/block.cuh"

constexpr int CHUNK_THREADS = 256, THREAD_LOGITS = 2 * PACK;
constexpr int CHUNK_LOGITS = CHUNK_THREADS * THREAD_LOGITS;
constexpr int MAX_CHUNKS = CHUNK_THREADS; // a block can give each chunk of a row a thread
constexpr int BATCH_ROWS = 2048;          // whose summaries are in the workspace at once

// Of some scaled logits z: peak = max z, mass = sum exp(z - peak), and
// moment = sum exp(z - peak) * (z - peak).
struct alignas(16) summary {
    float peak, mass, moment;
};

HOST_AND_DEVICE int chunk_count(const distribution &rows) {
    return (rows.vocabulary + CHUNK_LOGITS - 1) / CHUNK_LOGITS;
}

DEVICE float inverse_temperature_of(const distribution &rows, int64_t row) {
    return rows.sampling ? rows.sampling[row].inverse_temperature : rows.inverse_temperature;
}

// This thread's consecutive scaled logits; -infinity past the vocabulary.
struct held_logits {
    int first; // token
    float z[THREAD_LOGITS];

    DEVICE held_logits(const distribution &rows, int64_t row, int chunk)
        : first(chunk * CHUNK_LOGITS + threadIdx.x * THREAD_LOGITS) {
        float inverse_temperature = inverse_temperature_of(rows, row);
#pragma unroll
        for (int at = 0; at < THREAD_LOGITS; at += PACK) {
            int left = rows.vocabulary - first - at;
            pack logits =
                left > 0 ? pack_load<float>(rows.logits, row * rows.stride + first + at) : pack{};
            // Adding zero turns -0 into 0, so that equal values have equal bits.
            for (int i = 0; i < PACK; i++)
                z[at + i] = i < left ? fmaf(logits[i], inverse_temperature, 0) : -INFINITY;
        }
    }
};

// z - peak, kept finite so that an impossible token adds 0 * gap = 0 to a moment. NaN stays.
DEVICE float gap_below(float z, float peak) {
    constexpr float NO_MASS = -200;
    return z == -INFINITY || z - peak < NO_MASS ? NO_MASS : z - peak;
}

DEVICE float mass_below(float z, float peak) {
    return __expf(gap_below(z, peak));
}

// Merges a row's summaries. Every warp that calls it gets the same bits.
DEVICE summary summary_merge(const summary *chunks, int count) {
    int lane = threadIdx.x % WARP;
    summary whole = {-INFINITY};
    for (int chunk = lane; chunk < count; chunk += WARP)
        whole.peak = fmaxf(whole.peak, chunks[chunk].peak);
    whole.peak = warp_max(whole.peak);
    for (int chunk = lane; chunk < count; chunk += WARP) {
        summary part = chunks[chunk];
        float gap = gap_below(part.peak, whole.peak), share = __expf(gap);
        whole.mass = fmaf(share, part.mass, whole.mass);
        whole.moment = fmaf(share, fmaf(gap, part.mass, part.moment), whole.moment);
    }
    return {whole.peak, warp_sum(whole.mass), warp_sum(whole.moment)};
}

DEVICE token_score score_of(const distribution &rows, int64_t row, int token,
                            const summary &whole) {
    float z = rows.logits[row * rows.stride + token] * inverse_temperature_of(rows, row);
    float log_mass = logf(whole.mass);
    return {z - whole.peak - log_mass, log_mass - whole.moment / whole.mass, whole.peak + log_mass};
}

// The rows from `first` on, at most BATCH_ROWS of them.
distribution softmax_batch(const distribution &rows, int64_t first);

// Queues the summaries of a batch, [rows, chunks] at the start of the workspace. Returns NULL, with
// the failure recorded, if the vocabulary is too large.
const summary *softmax_summarize(cuda_context *context, const distribution &batch);
