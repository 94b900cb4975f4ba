// Log-probabilities and entropies of given tokens, and their gradients.
#include "cuda/ops/elementwise.cuh"
#include "cuda/ops/softmax.cuh"
#include "cuda/table.cuh"

namespace {

__global__ void __launch_bounds__(CHUNK_THREADS)
    summarize_kernel(const distribution rows, summary *summaries) {
    __shared__ float partials[3][WARP];
    dependency_trigger();
    dependency_wait();
    held_logits held(rows, blockIdx.y, blockIdx.x);
    summary part = {-INFINITY};
    for (float z : held.z)
        part.peak = fmaxf(part.peak, z);
    part.peak = block_max(part.peak, partials[0]);
    for (float z : held.z) {
        float gap = gap_below(z, part.peak), mass = __expf(gap);
        part.mass += mass;
        part.moment = fmaf(mass, gap, part.moment);
    }
    part.mass = block_sum(part.mass, partials[1]);
    part.moment = block_sum(part.moment, partials[2]);
    if (threadIdx.x == 0)
        summaries[blockIdx.y * gridDim.x + blockIdx.x] = part;
}

// A warp for each row.
__global__ void score_kernel(const score_tokens op, const summary *summaries) {
    int row = blockIdx.x, chunks = chunk_count(op.distribution);
    summary whole = summary_merge(summaries + row * chunks, chunks);
    if (threadIdx.x == 0)
        op.scores[row] = score_of(op.distribution, row, op.tokens[row], whole);
}

// By z: logprob has the derivative [the token] - p, and entropy -p * (log p + entropy).
template <typename T> __global__ void score_backward_kernel(const score_tokens_backward op) {
    const distribution &rows = op.forward.distribution;
    auto [row, column] = elementwise_place(static_cast<int>(rows.stride));
    if (column >= rows.stride)
        return;
    pack logits = pack_load<float>(rows.logits, row * rows.stride + column), d;
    token_score score = op.forward.scores[row];
    token_slope slope = op.slopes[row];
    int token = op.forward.tokens[row];
    float inverse_temperature = inverse_temperature_of(rows, row);
    for (int i = 0; i < PACK; i++) {
        float log_p = gap_below(logits[i] * inverse_temperature, score.log_sum);
        float pull = fmaf(slope.entropy, log_p + score.entropy, slope.logprob);
        float dz = fmaf(-__expf(log_p), pull, column + i == token ? slope.logprob : 0);
        d[i] = column + i < rows.vocabulary ? dz * inverse_temperature : 0;
    }
    pack_store<T>(op.d_logits, row * rows.stride + column, d);
}

} // namespace

distribution softmax_batch(const distribution &rows, int64_t first) {
    distribution batch = rows;
    batch.rows = smaller(BATCH_ROWS, rows.rows - first);
    batch.logits += first * rows.stride;
    if (batch.sampling)
        batch.sampling += first;
    return batch;
}

const summary *softmax_summarize(cuda_context *context, const distribution &batch) {
    if (batch.vocabulary > MAX_CHUNKS * CHUNK_LOGITS) {
        cuda_fail(context, "the vocabulary has %d tokens, and at most %d are supported",
                  batch.vocabulary, MAX_CHUNKS * CHUNK_LOGITS);
        return nullptr;
    }
    summary *summaries = static_cast<summary *>(context->workspace);
    dim3 grid(chunk_count(batch), batch.rows);
    cuda_launch(context, summarize_kernel, {grid, CHUNK_THREADS, 0, true}, batch, summaries);
    return summaries;
}

void cuda_score_tokens(backend *base, const score_tokens *op) {
    cuda_context *context = cuda_of(base);
    for (int64_t first = 0; first < op->distribution.rows; first += BATCH_ROWS) {
        score_tokens batch = {softmax_batch(op->distribution, first), op->tokens + first,
                              op->scores + first};
        const summary *summaries = softmax_summarize(context, batch.distribution);
        if (!summaries)
            return;
        cuda_launch(context, score_kernel, {unsigned(batch.distribution.rows), WARP}, batch,
                    summaries);
    }
}

void cuda_score_tokens_backward(backend *base, const score_tokens_backward *op) {
    const distribution &rows = op->forward.distribution;
    cuda_launch(cuda_of(base), FOR_DTYPE(base, score_backward_kernel),
                elementwise_shape(rows.rows, rows.stride), *op);
}
