// Gives every store its starting weights and optimizer state.
#pragma once

#include "shardd/holding.h"

bool load_stores(struct holdings *holdings, struct error *error);
