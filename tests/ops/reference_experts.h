// The definitions of the experts' operations, in double precision.
#pragma once

#include "common/backend/backend.h"

void reference_install_experts(struct backend *backend);
