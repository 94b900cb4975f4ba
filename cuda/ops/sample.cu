// Drawing tokens. `top_k` and `top_p` each come down to a floor under the scaled logits, which is
// found without sorting: digit by digit, from histograms of integers, whose sums have no order.
// `min_p` is a floor at a fixed distance under the peak.
#include "common/base/random.h"
#include "cuda/ops/softmax.cuh"
#include "cuda/table.cuh"

namespace {

using weight_sum = unsigned long long;

constexpr int DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS, THREAD_BINS = BINS / CHUNK_THREADS;
constexpr int DIGIT_SHIFTS[] = {21, 10, 0}; // the last digit's top bit is already in the prefix
// A mass is counted in units of 2^-39 of the largest. A chunk's sums of its upper and lower 20
// bits each fit the 32 that shared memory adds natively.
constexpr float MASS_UNITS = 0x1p39F;
constexpr int LOWER_BITS = 20;

// One row's search. It starts zeroed.
struct search {
    weight_sum histogram[BINS];
    weight_sum needed; // of the weight within the prefix
    uint32_t prefix;   // the digits found so far
    uint32_t floor;    // the rank of the least likely token that `top_k` and `top_p` keep
    float kept_mass[MAX_CHUNKS];
};

constexpr int64_t SUMMARY_BYTES = sizeof(summary) * BATCH_ROWS * MAX_CHUNKS;
static_assert(SUMMARY_BYTES + sizeof(search) * BATCH_ROWS <= WORKSPACE_BYTES);
static_assert(BATCH_ROWS <= COUNTER_COUNT);

// Whether the row has the limit that is sought by mass (top_p), or by count (top_k).
DEVICE bool is_limited(const distribution &rows, int row, bool by_mass) {
    sampling settings = rows.sampling[row];
    if (settings.greedy)
        return false;
    return by_mass ? settings.top_p < 1 : settings.top_k > 0 && settings.top_k < rows.vocabulary;
}

DEVICE bool is_limited(const distribution &rows, int row) {
    return is_limited(rows, row, false) || is_limited(rows, row, true) ||
           (!rows.sampling[row].greedy && rows.sampling[row].min_p > 0);
}

// An integer that orders as z does.
DEVICE uint32_t rank_of(float z) {
    uint32_t bits = __float_as_uint(z);
    return bits >> 31 ? ~bits : bits | 1U << 31;
}

// Finds the highest digit at which the weight from the top reaches what is needed, and clears the
// histogram for the next.
DEVICE void choose_digit(const sampling &settings, search &row, bool by_mass, int shift) {
    __shared__ weight_sum partials[WARP];
    bool first_digit = shift + DIGIT_BITS == 32;
    weight_sum needed = row.needed, weights[THREAD_BINS], held = 0;
    uint32_t prefix = first_digit ? 0 : row.prefix;
    int top = BINS - 1 - threadIdx.x * THREAD_BINS;
    for (int i = 0; i < THREAD_BINS; i++)
        held += weights[i] = __ldcg(&row.histogram[top - i]);
    for (int i = 0; i < THREAD_BINS; i++)
        row.histogram[top - i] = 0;

    auto [above, total] = block_scan(held, partials);
    if (first_digit) {
        needed = by_mass ? __double2ull_ru(double{settings.top_p} * total) : settings.top_k;
        needed = max(1ULL, min(needed, total));
    }
    for (int i = 0; i < THREAD_BINS; above += weights[i++])
        if (above < needed && needed <= above + weights[i]) {
            row.needed = needed - above;
            row.prefix = prefix | static_cast<uint32_t>(top - i) << shift;
            if (shift == 0)
                row.floor = row.prefix;
        }
}

// Counts one digit of the ranks that differ from the prefix only in `open_bits`, and are not under
// an earlier floor. A token weighs 1, or its mass. The row's last block to finish chooses the
// digit.
__global__ void __launch_bounds__(CHUNK_THREADS)
    digit_kernel(const sample_tokens op, const summary *summaries, search *searches,
                 unsigned *counters, bool by_mass, int shift, uint32_t open_bits) {
    __shared__ uint32_t uppers[BINS], lowers[BINS];
    for (int bin = threadIdx.x; bin < BINS; bin += CHUNK_THREADS)
        uppers[bin] = lowers[bin] = 0;
    dependency_trigger();
    dependency_wait();
    if (!is_limited(op.distribution, blockIdx.y, by_mass))
        return;
    __syncthreads();
    search &row = searches[blockIdx.y];
    const summary *chunks = summaries + blockIdx.y * gridDim.x;
    uint32_t lowest = max(row.prefix & ~open_bits, row.floor), highest = row.prefix | open_bits;

    if (rank_of(chunks[blockIdx.x].peak) >= lowest) {
        held_logits held(op.distribution, blockIdx.y, blockIdx.x);
        float peak = summary_merge(chunks, gridDim.x).peak;
        for (float z : held.z) {
            uint32_t rank = rank_of(z), bin = rank >> shift & (BINS - 1);
            if (rank < lowest || rank > highest)
                continue;
            weight_sum weight = by_mass ? __float2ull_rn(mass_below(z, peak) * MASS_UNITS) : 1;
            if (uint32_t upper = weight >> LOWER_BITS)
                atomicAdd(&uppers[bin], upper);
            if (uint32_t lower = weight & ((1 << LOWER_BITS) - 1))
                atomicAdd(&lowers[bin], lower);
        }
        __syncthreads();
        for (int bin = threadIdx.x; bin < BINS; bin += CHUNK_THREADS)
            if (weight_sum weight = (weight_sum{uppers[bin]} << LOWER_BITS) + lowers[bin])
                atomicAdd(&row.histogram[bin], weight);
    }

    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) {
        __threadfence();
        last = atomicInc(&counters[blockIdx.y], gridDim.x - 1) == gridDim.x - 1;
        __threadfence();
    }
    if (__syncthreads_or(last))
        choose_digit(op.distribution.sampling[blockIdx.y], row, by_mass, shift);
}

// The rank under which no token is kept, once the searches have ended. `peak` is the whole row's.
DEVICE uint32_t final_floor(const search &row, float min_p, float peak) {
    return min_p > 0 ? max(row.floor, rank_of(peak + logf(min_p))) : row.floor;
}

// The masses of this thread's tokens relative to `peak`, zero under the floor. Returns their sum.
DEVICE float keep(float (&masses)[THREAD_LOGITS], const held_logits &held, float peak,
                  uint32_t floor) {
    float sum = 0;
    for (int i = 0; i < THREAD_LOGITS; i++)
        sum += masses[i] = rank_of(held.z[i]) >= floor ? mass_below(held.z[i], peak) : 0;
    return sum;
}

__global__ void __launch_bounds__(CHUNK_THREADS)
    kept_mass_kernel(const distribution rows, const summary *summaries, search *searches) {
    __shared__ float partials[WARP];
    dependency_trigger();
    dependency_wait();
    if (!is_limited(rows, blockIdx.y))
        return;
    search &row = searches[blockIdx.y];
    const summary *chunks = summaries + blockIdx.y * gridDim.x;
    uint32_t floor =
        final_floor(row, rows.sampling[blockIdx.y].min_p, summary_merge(chunks, gridDim.x).peak);
    float peak = chunks[blockIdx.x].peak, masses[THREAD_LOGITS];
    if (rank_of(peak) < floor)
        return;
    held_logits held(rows, blockIdx.y, blockIdx.x);
    float mass = block_sum(keep(masses, held, peak, floor), partials);
    if (threadIdx.x == 0)
        row.kept_mass[blockIdx.x] = mass;
}

struct pick {
    int index;
    float rest; // of the target, past the mass before the pick
};

// Returns the offer of the last thread that makes one, or a pick of 0.
DEVICE pick last_offer(bool offered, pick offer) {
    __shared__ float partials[WARP];
    __shared__ pick chosen;
    float last = block_max(offered ? threadIdx.x : 0, partials);
    if (threadIdx.x == last)
        chosen = offered ? offer : pick{};
    __syncthreads();
    return chosen;
}

// The first of the largest: the first chunk that has the peak, then the first token in it.
DEVICE int greedy_token(const distribution &rows, int row, const summary *chunks, float peak) {
    __shared__ float partials[2][WARP];
    auto least = [](int value, float *space) {
        return -static_cast<int>(block_max(-value, space));
    };
    int count = chunk_count(rows), mine = threadIdx.x;
    int chunk = least(mine < count && chunks[mine].peak == peak ? mine : count - 1, partials[0]);
    held_logits held(rows, row, chunk);
    int token = rows.vocabulary - 1;
    for (int i = THREAD_LOGITS - 1; i >= 0; i--)
        if (held.z[i] == peak)
            token = min(token, held.first + i);
    return least(token, partials[1]);
}

// The first token at which the running mass exceeds the target is the last with any mass at which
// the mass before it does not. Sought so, rounding can never lead to a token that is not kept.
DEVICE int random_token(const distribution &rows, int row, const summary *chunks, float peak,
                        const search *filter, float uniform) {
    __shared__ float partials[2][WARP];
    int mine = threadIdx.x;
    float mass = 0;
    if (mine < chunk_count(rows))
        mass = mass_below(chunks[mine].peak, peak) *
               (filter ? filter->kept_mass[mine] : chunks[mine].mass);
    auto [before, total] = block_scan(mass, partials[0]);
    float target = uniform * total;
    pick chunk = last_offer(mass > 0 && before <= target, {mine, target - before});

    held_logits held(rows, row, chunk.index);
    float masses[THREAD_LOGITS];
    uint32_t floor = filter ? final_floor(*filter, rows.sampling[row].min_p, peak) : 0;
    before = block_scan(keep(masses, held, peak, floor), partials[1]).before;
    int token = -1;
    for (int i = 0; i < THREAD_LOGITS; before += masses[i++])
        if (masses[i] > 0 && before <= chunk.rest)
            token = held.first + i;
    return last_offer(token >= 0, {token}).index;
}

// It lets nothing start before it ends, since attention reads the positions without waiting.
__global__ void __launch_bounds__(CHUNK_THREADS)
    draw_kernel(const sample_tokens op, const summary *summaries, const search *searches) {
    const distribution &rows = op.distribution;
    int row = blockIdx.x;
    dependency_wait();
    int position = op.positions[row];
    if (position < 0)
        return;
    const summary *chunks = summaries + row * chunk_count(rows);
    summary whole = summary_merge(chunks, chunk_count(rows));
    sampling settings = rows.sampling[row];
    const search *filter = searches && is_limited(rows, row) ? searches + row : nullptr;
    int token = settings.greedy ? greedy_token(rows, row, chunks, whole.peak)
                                : random_token(rows, row, chunks, whole.peak, filter,
                                               random_uniform(settings.key, position));
    if (threadIdx.x == 0) {
        op.tokens[row] = token;
        op.draws[row * DRAW_RING + position % DRAW_RING] = {
            token, score_of(rows, row, token, whole).logprob};
        op.positions[row] = position + 1;
        __threadfence();
    }
}

// Queues the searches for the rows' floors, or returns NULL if every token is kept.
const search *filter(cuda_context *context, const sample_tokens &op, const summary *summaries) {
    const distribution &rows = op.distribution;
    if (!op.any_top_k && !op.any_top_p && !op.any_min_p)
        return nullptr;
    auto *searches =
        reinterpret_cast<search *>(static_cast<char *>(context->workspace) + SUMMARY_BYTES);
    cuda_zero(context, searches, rows.rows * sizeof(search));

    launch_shape shape = {dim3(chunk_count(rows), rows.rows), CHUNK_THREADS, 0, true};
    auto find_floor = [&](bool weighed) {
        uint32_t open_bits = UINT32_MAX;
        for (int shift : DIGIT_SHIFTS) {
            cuda_launch(context, digit_kernel, shape, op, summaries, searches, context->counters,
                        weighed, shift, open_bits);
            open_bits = (1U << shift) - 1;
        }
    };
    if (op.any_top_k)
        find_floor(false);
    if (op.any_top_p)
        find_floor(true);
    cuda_launch(context, kept_mass_kernel, shape, rows, summaries, searches);
    return searches;
}

} // namespace

void cuda_sample_tokens(backend *base, const sample_tokens *op) {
    cuda_context *context = cuda_of(base);
    for (int64_t first = 0; first < op->distribution.rows; first += BATCH_ROWS) {
        sample_tokens batch = *op;
        batch.distribution = softmax_batch(op->distribution, first);

        batch.positions += first;
        batch.tokens += first;
        batch.draws += first * DRAW_RING;
        const summary *summaries = softmax_summarize(context, batch.distribution);
        if (!summaries)
            return;
        const search *searches = filter(context, batch, summaries);
        cuda_launch(context, draw_kernel,
                    {unsigned(batch.distribution.rows), CHUNK_THREADS, 0, true}, batch, summaries,
                    searches);
    }
}
