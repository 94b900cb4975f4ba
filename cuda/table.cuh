// The entries of the back end's table, by the file that has them. backend.h says what they do.
#pragma once

#include "cuda/context.cuh"

// queue.cu
bool cuda_wait(cuda_context *, lane); // returns whether all queued work has succeeded
bool cuda_finish(backend *, error *);
void cuda_record(backend *, lane, int event);
void cuda_await(backend *, lane, int event);
void cuda_graph_begin(backend *);
graph *cuda_graph_end(backend *, error *);
void cuda_graph_replay(backend *, graph *);
void cuda_graph_free(backend *, graph *);

// Paces a loop that polls: it spins at first, then sleeps, and calls `on_wait` as promised.
class poller {
  public:
    explicit poller(const cuda_context *context);
    double pause(); // returns the seconds waited so far

  private:
    const backend_options &options;
    double start, reported;
};

// memory.cu
void *cuda_allocate(backend *, int64_t bytes, place, error *);
void cuda_deallocate(backend *, void *memory, place);
void cuda_copy(backend *, lane, void *to, const void *from, int64_t bytes);
void cuda_zero(backend *, void *to, int64_t bytes);
bool cuda_download(backend *, void *to, const void *from, int64_t bytes, error *);
void *cuda_reserve(backend *, int64_t bytes, error *);
void cuda_unreserve(backend *, void *address, int64_t bytes);
region *cuda_region_create(backend *, int64_t bytes, place, int *descriptor, error *);
region *cuda_region_import(backend *, int64_t bytes, int descriptor, error *);
bool cuda_region_map(backend *, region *, void *address, enum access, error *);
void cuda_region_unmap(backend *, region *, void *address);
void cuda_region_close(backend *, region *);
CUmemAllocationProp cuda_region_properties(int device, place);

// group.cu
bool cuda_group_make_id(backend *, group_id *, error *);
bool cuda_group_join(backend *, const group_id *, int rank, int ranks, error *);
void cuda_all_gather(backend *, enum lane, void *whole, const void *share, int64_t share_bytes);
void cuda_reduce_scatter(backend *, float *whole, int64_t share_count);
bool cuda_group_check(cuda_context *); // false, with the failure recorded, once the group is broken
void cuda_group_close(cuda_context *);

// linear/linear.cu
void cuda_linear(backend *, const linear *);
void cuda_linear_backward(backend *, const linear_backward *);

// delta/forward.cu, delta/decode.cu and delta/backward.cu
void cuda_delta(backend *, const struct delta *);
void cuda_delta_decode(backend *, const struct delta *);
void cuda_delta_backward(backend *, const delta_backward *);

// ops/add.cu
void cuda_add_scaled(backend *, const add_scaled *);

// ops/nf4.cu
void cuda_quantize(backend *, const quantize *);
void cuda_dequantize(backend *, const dequantize *);

// ops/rows.cu
void cuda_copy_strided(backend *, const copy_strided *);
void cuda_gather_rows(backend *, const gather_rows *);
void cuda_scatter_rows(backend *, const scatter_rows *);

// ops/norm.cu
void cuda_norm(backend *, const struct norm *);
void cuda_norm_backward(backend *, const norm_backward *);

// ops/activation.cu
void cuda_activate(backend *, const activate *);
void cuda_activate_backward(backend *, const activate_backward *);

// ops/score.cu and ops/sample.cu
void cuda_score_tokens(backend *, const score_tokens *);
void cuda_score_tokens_backward(backend *, const score_tokens_backward *);
void cuda_sample_tokens(backend *, const sample_tokens *);

// ops/flat.cu
void cuda_adamw(backend *, const adamw *);
void cuda_fill_random(backend *, const fill_random *);
void cuda_convert(backend *, void *to, enum dtype, const void *from, enum dtype, int64_t count);
void cuda_blend(backend *, float *to, float keep, const float *from, float take, int64_t count);
void cuda_sum_squares(backend *, double *total, const float *values, int64_t count);
