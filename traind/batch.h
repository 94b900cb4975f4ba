// A micro-batch: checked as it arrives, and put on the device.
#pragma once

#include "common/control/message.h"
#include "common/job/workspace.h"
#include "common/model/pass.h"

// A view of a PASS message.
struct batch {
    const struct pass_request *request;
    int64_t rows, outputs, sequences;
    int32_t segment_count;
    const int32_t *tokens;
    const struct segment *segments;
    const int32_t *sequence_outputs, *output_rows, *targets;
    const struct term *terms;
};

// Fails if any index would lead a kernel outside its buffers.
bool batch_read(const struct message *message, const struct job *job, struct batch *batch);

// Uploads the indexes, and gives the pass that reads them. `*targets` is their place on the device.
struct pass batch_upload(const struct batch *batch, const struct model *model,
                         const struct training_workspace *workspace, const int32_t **targets);
