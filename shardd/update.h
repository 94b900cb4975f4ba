// Applies the optimizer to a store: the only place where weights change.
#pragma once

#include "shardd/holding.h"

// Queues the update, and the exchange of new weights where each rank computes only its share of
// weights that it holds whole.
void update_store(const struct holding *holding, const struct update *update);
