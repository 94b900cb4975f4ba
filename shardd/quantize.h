// Takes a whole unit between a layout that has matrices in NF4 and one that has none. Both
// functions queue their work on the compute lane.
#pragma once

#include "common/backend/backend.h"
#include "common/model/layout.h"

struct laid_unit {
    const struct unit_layout *layout;
    char *data;
};

// `from` is in fp32.
void unit_quantize(struct backend *backend, struct laid_unit to, struct laid_unit from);

// `to` is in the back end's dtype.
void unit_dequantize(struct backend *backend, struct laid_unit to, struct laid_unit from);
