// Checks and uploads micro-batches.
#include "traind/batch.h"

#include <string.h>

static bool all_below(const int32_t *values, int64_t count, int64_t limit) {
    for (int64_t i = 0; i < count; i++)
        if (values[i] < 0 || values[i] >= limit)
            return false;
    return true;
}

static bool segments_tile_rows(const struct batch *batch, int32_t max_positions) {
    int64_t row = 0;
    struct segment leader = {0};
    for (int32_t i = 0; i < batch->segment_count; i++) {
        struct segment segment = batch->segments[i];
        if (segment.past == 0)
            leader = segment;
        else if (segment.source != leader.start || segment.past > leader.length ||
                 segment.past < 0 || segment.past % PAGE_TOKENS)
            return false;
        if (segment.start != row || segment.length < 1 ||
            segment.length > max_positions - segment.past)
            return false;
        row += segment.length;
    }
    return row == batch->rows;
}

bool batch_read(const struct message *message, const struct job *job, struct batch *batch) {
    const struct pass_body *body = &message->pass;
    *batch = (struct batch){.request = body->request,
                            .rows = body->tokens.count,
                            .outputs = body->output_rows.count,
                            .sequences = body->sequence_outputs.count,
                            .segment_count = (int32_t)body->segments.count,
                            .tokens = body->tokens.items,
                            .segments = body->segments.items,
                            .sequence_outputs = body->sequence_outputs.items,
                            .output_rows = body->output_rows.items,
                            .targets = body->targets.items,
                            .terms = body->terms.items};
    const struct pass_request *request = batch->request;
    if (!all_below(&request->model, 1, job->model_count) || request->loss.kind >= LOSS_KINDS ||
        (request->backward && !job_trained_store(job, request->model)))
        return false;
    int64_t outputs = 0;
    for (int64_t i = 0; i < batch->sequences; i++)
        outputs += batch->sequence_outputs[i];
    int32_t vocabulary = job->stores[job->models[request->model].base].shape.vocabulary;
    return larger(batch->rows, batch->outputs) <= plan_pass_tokens(&job->plan, request->backward) &&
           outputs == batch->outputs && body->targets.count == outputs &&
           body->terms.count == outputs &&
           all_below(batch->sequence_outputs, batch->sequences, outputs + 1) &&
           all_below(batch->tokens, batch->rows, vocabulary) &&
           all_below(batch->targets, outputs, vocabulary) &&
           all_below(batch->output_rows, outputs, batch->rows) &&
           segments_tile_rows(batch, job->plan.max_positions);
}

// The row numbers in the stable order of their indexes, by counting.
static void sort_rows(int32_t *order, const int32_t *index, int64_t count) {
    int64_t range = 0;
    for (int64_t row = 0; row < count; row++)
        range = larger(range, index[row] + 1);
    int32_t *starts = NEW(int32_t, range + 1);
    for (int64_t row = 0; row < count; row++)
        starts[index[row] + 1]++;
    for (int64_t value = 0; value < range; value++)
        starts[value + 1] += starts[value];
    for (int32_t row = 0; row < count; row++)
        order[starts[index[row]]++] = row;
    free(starts);
}

struct pass batch_upload(const struct batch *batch, const struct model *model,
                         const struct training_workspace *workspace, const int32_t **targets) {
    // The arrays lie `stride` apart, and go up in one copy. Only backward needs the orders.
    enum { TOKENS, POSITIONS, OUTPUTS, TARGETS, TOKEN_ORDER, POSITION_ORDER, OUTPUT_ORDER, ARRAYS };
    _Static_assert((int)ARRAYS == (int)TRAINING_INDEXES, "the workspace has room for them");
    int64_t stride = round_up(larger(batch->rows, batch->outputs), 4);
    int64_t count = stride * (batch->request->backward ? ARRAYS : TOKEN_ORDER);
    int32_t *host = NEW(int32_t, count), *device = workspace->indexes;

    memcpy(host + TOKENS * stride, batch->tokens, batch->rows * sizeof *host);
    memcpy(host + OUTPUTS * stride, batch->output_rows, batch->outputs * sizeof *host);
    memcpy(host + TARGETS * stride, batch->targets, batch->outputs * sizeof *host);
    for (int32_t i = 0; i < batch->segment_count; i++)
        for (int32_t row = 0; row < batch->segments[i].length; row++)
            host[POSITIONS * stride + batch->segments[i].start + row] =
                batch->segments[i].past + row;
    if (batch->request->backward) {
        sort_rows(host + TOKEN_ORDER * stride, batch->tokens, batch->rows);
        sort_rows(host + POSITION_ORDER * stride, host + POSITIONS * stride, batch->rows);
        sort_rows(host + OUTPUT_ORDER * stride, batch->output_rows, batch->outputs);
    }
    struct backend *backend = model->backend;
    backend->copy(backend, LANE_COMPUTE, device, host, count * (int64_t)sizeof *host);
    backend->copy(backend, LANE_COMPUTE, workspace->segments, batch->segments,
                  batch->segment_count * (int64_t)sizeof(struct segment));
    free(host);

    *targets = device + TARGETS * stride;
    return (struct pass){
        .model = model,
        .activations = workspace->activations,
        .rows = batch->rows,
        .tokens = {device + TOKENS * stride, device + TOKEN_ORDER * stride},
        .positions = {device + POSITIONS * stride, device + POSITION_ORDER * stride},
        .segments = workspace->segments,
        .host_segments = batch->segments,
        .segment_count = batch->segment_count,
        .output_count = batch->outputs,
        .outputs = {device + OUTPUTS * stride, device + OUTPUT_ORDER * stride}};
}
