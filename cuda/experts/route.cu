// Choosing each row's experts, and sorting the choices by expert.
#include "cuda/experts/experts.cuh"

namespace {

constexpr int ROWS_PER_BLOCK = 4; // a warp for each

// Orders as the floats do. It is never 0, which marks an expert that cannot be chosen.
DEVICE unsigned order_key(float logit) {
    unsigned bits = __float_as_uint(logit + 0.0F);
    return max(bits >> 31 ? ~bits : bits | 1U << 31, 1U);
}

// Of a row, by a warp. `top` is its largest logit.
DEVICE float sum_exponentials(const float *logits, int experts, float top) {
    float sum = 0;
    for (int expert = threadIdx.x % WARP; expert < experts; expert += WARP)
        sum += expf(logits[expert] - top);
    return warp_sum(sum);
}

// A lane holds the keys of EACH experts, and ends with the choice whose rank is its number.
template <int EACH> __global__ void choose_kernel(const __grid_constant__ route op) {
    const routing &routing = op.routing;
    int lane = threadIdx.x % WARP;
    int64_t row = int64_t{blockIdx.x} * ROWS_PER_BLOCK + threadIdx.x / WARP;
    dependency_trigger();
    dependency_wait();
    if (row >= routing.rows)
        return;
    const float *logits = op.logits + row * op.stride;
    unsigned keys[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i++)
        keys[i] = i * WARP + lane < routing.experts ? order_key(logits[i * WARP + lane]) : 0;

    int choice = 0;
    for (int rank = 0; rank < routing.chosen; rank++) {
        unsigned best = 0, expert = 0;
#pragma unroll
        for (int i = 0; i < EACH; i++)
            if (keys[i] > best) {
                best = keys[i];
                expert = i * WARP + lane;
            }
        bool leads = best == __reduce_max_sync(ALL_LANES, best);
        expert = __reduce_min_sync(ALL_LANES, leads ? expert : MAX_EXPERTS);
#pragma unroll
        for (int i = 0; i < EACH; i++)
            keys[i] = i * WARP + lane == expert ? 0 : keys[i];
        choice = lane == rank ? expert : choice;
    }

    float logit = logits[choice], top = __shfl_sync(ALL_LANES, logit, 0);
    float share = lane < routing.chosen ? expf(logit - top) : 0;
    float total = op.normalize ? warp_sum(share) : sum_exponentials(logits, routing.experts, top);
    if (lane < routing.chosen) {
        routing.choices[row * routing.chosen + lane] = choice;
        routing.weights[row * routing.chosen + lane] = share / total;
    }
}

// A block places one expert's choices, and each of its warps those in one run of all the choices.
// The first pass counts, which tells every warp where its own begin.
__global__ void sort_kernel(const __grid_constant__ routing routing, expert_tally *tally) {
    __shared__ int lower_counts[WARP], own_counts[WARP];
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, warps = blockDim.x / WARP;
    int expert = blockIdx.x, total = routing.rows * routing.chosen;
    int run = (total + warps - 1) / warps, first = warp * run, end = min(first + run, total);
    dependency_trigger();
    dependency_wait();

    int lower = 0, own = 0;
#pragma unroll 4
    for (int i = first + lane; i < end; i += WARP) {
        int choice = routing.choices[i];
        lower += choice < expert;
        own += choice == expert;
    }
    lower = __reduce_add_sync(ALL_LANES, lower);
    own = __reduce_add_sync(ALL_LANES, own);
    if (lane == 0) {
        lower_counts[warp] = lower;
        own_counts[warp] = own;
    }
    bool touched = __syncthreads_or(own);
    int place = __reduce_add_sync(ALL_LANES, (lane < warps ? lower_counts[lane] : 0) +
                                                 (lane < warp ? own_counts[lane] : 0));
    if (threadIdx.x == 0)
        routing.starts[expert] = place;
    if (threadIdx.x == 0 && tally && expert < routing.experts) {
        atomicAdd(reinterpret_cast<unsigned long long *>(&tally->experts), 1);
        atomicAdd(reinterpret_cast<unsigned long long *>(&tally->touched), touched);
    }

    for (int i = first + lane, last = place + own; place < last; i += WARP) {
        bool found = i < end && routing.choices[i] == expert;
        unsigned finders = __ballot_sync(ALL_LANES, found);
        int mine = place + __popc(finders & ((1U << lane) - 1));
        if (found) {
            routing.places[i] = mine;
            routing.origins[mine] = i;
        }
        place += __popc(finders);
    }
}

// d_logit = probability * (d_weight - the sum of weight * d_weight), with no d_weight for an expert
// that was not chosen.
template <typename T> __global__ void backward_kernel(const __grid_constant__ route_backward op) {
    const route &forward = op.forward;
    const routing &routing = forward.routing;
    int lane = threadIdx.x % WARP;
    int64_t row = int64_t{blockIdx.x} * ROWS_PER_BLOCK + threadIdx.x / WARP;
    if (row >= routing.rows)
        return;
    bool chooses = lane < routing.chosen;
    int64_t at = row * routing.chosen + (chooses ? lane : 0);
    float weight = routing.weights[at], d_weight = op.d_weights[at];
    float mean = warp_sum(chooses ? weight * d_weight : 0);

    const float *logits = forward.logits + row * forward.stride;
    T *d_logits = static_cast<T *>(op.d_logits) + row * forward.stride;
    float top = logits[routing.choices[row * routing.chosen]];
    float factor = -mean / sum_exponentials(logits, routing.experts, top);
    for (int expert = lane; expert < forward.stride; expert += WARP) {
        bool counts = !forward.normalize && expert < routing.experts;
        d_logits[expert] = static_cast<T>(counts ? expf(logits[expert] - top) * factor : 0);
    }
    __syncwarp();
    if (chooses)
        d_logits[routing.choices[at]] = static_cast<T>(weight * (d_weight - mean));
}

} // namespace

void cuda_route(backend *base, const route *op) {
    constexpr int FEW = 4, CHOICES_PER_WARP = 4 * WARP;
    cuda_context *context = cuda_of(base);
    const routing &routing = op->routing;
    cuda_launch(context,
                routing.experts <= FEW * WARP ? choose_kernel<FEW>
                                              : choose_kernel<MAX_EXPERTS / WARP>,
                {blocks_for(routing.rows, ROWS_PER_BLOCK), ROWS_PER_BLOCK * WARP, 0, true}, *op);
    // One more block finds where the last expert ends.
    unsigned warps = smaller(WARP, 1 + routing.rows * routing.chosen / CHOICES_PER_WARP);
    cuda_launch(context, sort_kernel, {routing.experts + 1U, warps * WARP, 0, true}, routing,
                op->tally);
}

void cuda_route_backward(backend *base, const route_backward *op) {
    cuda_context *context = cuda_of(base);
    cuda_launch(context, FOR_DTYPE(context, backward_kernel),
                {blocks_for(op->forward.routing.rows, ROWS_PER_BLOCK), ROWS_PER_BLOCK * WARP}, *op);
}
