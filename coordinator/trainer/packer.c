// Cuts a workload greedily, at the smallest capacity that needs no more micro-batches than it must.
#include "coordinator/trainer/packer.h"

#include "common/base/number.h"

struct outline {
    int32_t rows; // up to its last output; later tokens are only targets
    int32_t outputs;
    int32_t shareable; // leading rows that equal the previous sequence's: whole pages, with at
                       // most its first output among them
};

static struct outline outline_of(const struct workload *workload, int64_t index) {
    const struct sample *sample = workload->samples[index];
    struct outline outline = {.rows = (int32_t)sample->tokens.count, .outputs = 1};
    int32_t before_outputs = outline.rows;
    if (workload->outputs == OUTPUT_BEFORE_TRAINED) {
        outline = (struct outline){.outputs = sample_trained_tokens(sample)};
        for (size_t i = 0; i < sample->spans.count; i++) {
            const struct span *span = &sample->spans.items[i];
            if (span->trained) {
                outline.rows = span->end - 1;
                before_outputs = (int32_t)smaller(before_outputs, span->start);
            }
        }
    }
    if (index > 0) {
        const struct sample *previous = workload->samples[index - 1];
        int64_t most =
            smaller(smaller(before_outputs, outline.rows), (int64_t)previous->tokens.count);
        while (outline.shareable < most &&
               sample->tokens.items[outline.shareable] == previous->tokens.items[outline.shareable])
            outline.shareable++;
        outline.shareable -= outline.shareable % PAGE_TOKENS;
    }
    return outline;
}

int64_t workload_outputs(const struct workload *workload) {
    if (workload->outputs == OUTPUT_LAST)
        return workload->count;
    int64_t outputs = 0;
    for (int64_t i = 0; i < workload->count; i++)
        outputs += sample_trained_tokens(workload->samples[i]);
    return outputs;
}

struct packer {
    const struct workload *workload;
    struct outline *outlines; // with an empty one after the last
};

// A micro-batch in the making.
struct filling {
    int64_t rows, outputs;
    int32_t leader_start;
    int32_t leader_rows; // how many of them the latest sequence has in common with it
};

// Accounts for the sequence, and gives its segment. It follows the current leader, unless it would
// serve the next sequence better by being a leader itself.
static struct segment fill(const struct packer *packer, struct filling *filling, int64_t index) {
    struct outline outline = packer->outlines[index];
    int32_t past = (int32_t)smaller(filling->leader_rows, outline.shareable);
    if (past == 0 || packer->outlines[index + 1].shareable > past) {
        past = 0;
        filling->leader_start = (int32_t)filling->rows;
    }
    filling->leader_rows = past ? past : outline.rows - outline.rows % PAGE_TOKENS;
    struct segment segment = {(int32_t)filling->rows, outline.rows - past, past,
                              filling->leader_start};
    filling->rows += segment.length;
    filling->outputs += outline.outputs;
    return segment;
}

// Where the micro-batch that starts at `first` ends. It takes one run even if that does not fit.
static int64_t cut(const struct packer *packer, int64_t first, int64_t capacity) {
    const struct workload *workload = packer->workload;
    struct filling filling = {0};
    int64_t end = first;
    for (; end < workload->count; end += workload->together) {
        for (int64_t i = end; i < end + workload->together; i++)
            fill(packer, &filling, i);
        if (end > first && larger(filling.rows, filling.outputs) > capacity)
            break;
    }
    return end;
}

static int64_t batches_needed(const struct packer *packer, int64_t capacity) {
    int64_t count = 0;
    for (int64_t first = 0; first < packer->workload->count; first = cut(packer, first, capacity))
        count++;
    return count;
}

static void add_output(struct micro_batch *batch, struct segment segment, int32_t position,
                       int32_t target) {
    ARRAY_PUSH(&batch->output_rows, position < segment.past
                                        ? segment.source + position
                                        : segment.start + position - segment.past);
    ARRAY_PUSH(&batch->targets, target);
}

static struct micro_batch pack(const struct packer *packer, int64_t first, int64_t end) {
    struct micro_batch batch = {0};
    struct filling filling = {0};
    for (int64_t index = first; index < end; index++) {
        const struct sample *sample = packer->workload->samples[index];
        const int32_t *tokens = sample->tokens.items;
        struct segment segment = fill(packer, &filling, index);
        if (segment.length)
            ARRAY_PUSH(&batch.segments, segment);
        for (int32_t row = 0; row < segment.length; row++)
            ARRAY_PUSH(&batch.tokens, tokens[segment.past + row]);
        ARRAY_PUSH(&batch.sequence_outputs, packer->outlines[index].outputs);

        if (packer->workload->outputs == OUTPUT_LAST) {
            add_output(&batch, segment, (int32_t)sample->tokens.count - 1, 0);
            continue;
        }
        for (size_t i = 0; i < sample->spans.count; i++) {
            struct span span = sample->spans.items[i];
            for (int32_t at = span_first_trained(span); span.trained && at < span.end; at++)
                add_output(&batch, segment, at - 1, tokens[at]);
        }
    }
    return batch;
}

struct packing packing_make(const struct workload *workload, int64_t capacity, int32_t ranks) {
    struct packer packer = {workload, NEW(struct outline, workload->count + 1)};
    for (int64_t i = 0; i < workload->count; i++)
        packer.outlines[i] = outline_of(workload, i);

    struct packing packing = {.count =
                                  round_up(larger(batches_needed(&packer, capacity), 1), ranks)};
    for (int64_t too_small = 0; capacity - too_small > 1;) {
        int64_t middle = (too_small + capacity) / 2;
        if (batches_needed(&packer, middle) <= packing.count)
            capacity = middle;
        else
            too_small = middle;
    }
    packing.batches = NEW(struct micro_batch, packing.count);
    for (int64_t i = 0, first = 0; first < workload->count; i++) {
        int64_t end = cut(&packer, first, capacity);
        packing.batches[i] = pack(&packer, first, end);
        first = end;
    }
    free(packer.outlines);
    return packing;
}

void packing_free(struct packing *packing) {
    for (int64_t i = 0; i < packing->count; i++) {
        struct micro_batch *batch = &packing->batches[i];
        ARRAY_FREE(&batch->tokens);
        ARRAY_FREE(&batch->segments);
        ARRAY_FREE(&batch->sequence_outputs);
        ARRAY_FREE(&batch->output_rows);
        ARRAY_FREE(&batch->targets);
    }
    free(packing->batches);
    *packing = (struct packing){0};
}
