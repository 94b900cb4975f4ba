// What the parts of the hub client share.
#pragma once

#include "coordinator/hub/hub.h"

// Whether a relative path stays within the folder that it is joined to.
bool hub_path_is_safe(const char *path);
