// Makes one row into an example that is ready to store. Any number of threads may do so at once.
#pragma once

#include "coordinator/data/parts.h"

struct prepared {
    enum { ROW_FAILED, ROW_EMPTY, ROW_TOO_LONG, ROW_KEPT } outcome;
    struct error error;           // why it failed, or is too long; without its place
    struct buffer record;         // the caller frees it
    json_t *notices, *columns;    // the caller frees them
    struct dataset_counts counts; // of this row alone
};

void prepare_row(const struct dataset_request *request, const struct corpus *corpus, int64_t number,
                 struct extent extent, struct prepared *prepared);
