// What this rank holds of one store, and where.
#pragma once

#include "common/control/worker.h"
#include "common/job/partition.h"
#include "common/weights/slices.h"

struct holding {
    struct worker *worker;
    const struct store *store;
    struct layout layout;
    struct partition weight_shares, state_shares;
    char *weights;
    float *gradients, *optimizer; // NULL if the store is frozen
    module_set replaced;          // the modules of a base that were loaded from an adapter's folder
};

// All of a rank's memory: the lent regions, which its worker has, and the optimizer's.
struct holdings {
    struct worker *worker;
    char *private_regions[REGION_COUNT];
    struct holding stores[MAX_STORES];
};

bool holdings_open(struct holdings *holdings, struct worker *worker, struct error *error);
void holdings_close(struct holdings *holdings);

bool holding_is_quantized(const struct holding *holding, int32_t unit);

// What the rank has of a unit: bytes of its weights, and elements of its optimizer state.
struct unit_range holding_weight_extent(const struct holding *holding, int32_t unit);
struct unit_range holding_state_extent(const struct holding *holding, int32_t unit);

// The address of one byte of a unit's weights. Here and below, the rank must have that place.
char *holding_weights(const struct holding *holding, int32_t unit, int64_t offset);

// The addresses of one element of a trainable store's unit.
void *holding_trained_weights(const struct holding *holding, int32_t unit, int64_t element);
float *holding_gradients(const struct holding *holding, int32_t unit, int64_t element);
float *holding_state(const struct holding *holding, enum optimizer_array array, int32_t unit,
                     int64_t element);

// Queues the putting together of a whole unit of the weights, or of their average, at `whole`.
// Every rank must do the same. Later work on the compute lane sees the result.
void holding_gather(const struct holding *holding, int32_t unit, bool average, char *whole);

// Completes a whole unit in which each rank has only its own share up to date.
void holding_exchange(const struct holding *holding, int32_t unit, char *whole);
