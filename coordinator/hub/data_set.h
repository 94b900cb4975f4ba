// Tells the address of a whole data set from that of a file in one.
#pragma once

#include "common/base/text.h"
#include "coordinator/hub/hub.h"

// Whether it is hf://datasets/OWNER/NAME[@REVISION], with no file after it.
static inline bool hub_names_data_set(const char *address) {
    if (!text_starts_with(address, HUB_DATA_PREFIX))
        return false;
    const char *name = address + strlen(HUB_DATA_PREFIX);
    return strchr(name, '/') == strrchr(name, '/');
}
