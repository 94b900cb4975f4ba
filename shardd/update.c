// AdamW over the part of each unit for which this rank has the optimizer's state. Offloaded state
// is read and written where it lies, so both directions of the link are busy at once.
#include "shardd/update.h"

#include "common/base/number.h"

static void update_range(const struct holding *holding, const struct update *update, int32_t unit,
                         int64_t first, int64_t end, float weight_decay) {
    struct backend *backend = holding->worker->backend;
    if (first >= end)
        return;
    struct adamw call = {.count = end - first,
                         .gradient = holding_gradients(holding, unit, first),
                         .master = holding_state(holding, ARRAY_MASTER, unit, first),
                         .first = holding_state(holding, ARRAY_FIRST, unit, first),
                         .second = holding_state(holding, ARRAY_SECOND, unit, first),
                         .weights = holding_trained_weights(holding, unit, first),
                         .gradient_scale = update->gradient_scale,
                         .learning_rate = update->learning_rate,
                         .beta1 = update->beta1,
                         .beta2 = update->beta2,
                         .epsilon = update->epsilon,
                         .weight_decay = weight_decay,
                         .correction1 = update->correction1,
                         .correction2 = update->correction2};
    backend->adamw(backend, &call);
    if (holding->store->averaged)
        backend->blend(backend, holding_state(holding, ARRAY_AVERAGE, unit, first),
                       update->average_decay, call.master, 1 - update->average_decay, call.count);
}

void update_store(const struct holding *holding, const struct update *update) {
    const struct store *store = holding->store;
    const struct layout *layout = &holding->layout;
    for (int32_t unit = 0; unit < layout->units; unit++) {
        struct unit_range extent = holding_state_extent(holding, unit);
        int64_t end = smaller(extent.first + extent.count, layout_unit(layout, unit)->elements);
        int64_t decayed = layout_unit(layout, unit)->decayed_elements;
        update_range(holding, update, unit, extent.first, smaller(end, decayed),
                     update->weight_decay);
        update_range(holding, update, unit, larger(extent.first, decayed), end, 0);
        if (store->optimizer.sharded && !store->weights.sharded)
            holding_exchange(holding, unit, holding_weights(holding, unit, 0));
        worker_progress(holding->worker);
    }
}
