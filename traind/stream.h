// Presents a store's units whole, one after another, wherever the plan has put them, and takes
// their gradients to where the plan wants those. The next unit's gather and the last one's
// reduction run on the transfer lane, beside the computation.
//
// Which collectives are called depends on the model and the request alone, never on the rows, so
// every rank makes the same calls.
#pragma once

#include "common/control/worker.h"
#include "common/job/partition.h"
#include "common/job/workspace.h"

struct stream {
    struct backend *backend;
    const struct store *store; // NULL for a model's absent adapters, and then nothing is done
    struct partition weight_shares, gradient_shares;
    const char *weights; // the store's arrays
    float *gradients;    // NULL unless this pass trains the store
    bool last;           // of the passes that add up to the gradient
    struct slots slots;
    int first_event;
    int32_t fetched[SLOT_COUNT];  // the unit in each slot of weights, or NONE
    int32_t reducing[SLOT_COUNT]; // the unit whose reduced gradient each slot still holds, or NONE
};

// Opens one of a pass's two streams, `number` 0 or 1.
void stream_open(struct stream *stream, const struct worker *worker, int32_t store, int number,
                 const struct slots *slots, const struct pass_request *request);

// A unit's weights, good until the next call for a unit of the same slot. `next` may be NONE.
const void *stream_weights(struct stream *stream, int32_t unit, int32_t next);

// Where a unit's gradient is to be added, between these two calls. NULL if it is not trained.
float *stream_begin_gradient(struct stream *stream, int32_t unit);
void stream_end_gradient(struct stream *stream, int32_t unit);

// Waits for the reductions. After the last pass it adds the squares of this rank's share of the
// gradient to *sum_of_squares, which is on the device.
void stream_close(struct stream *stream, double *sum_of_squares);
