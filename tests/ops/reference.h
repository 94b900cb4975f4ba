// The operations as operations.h defines them, element by element in double precision.
#pragma once

#include "common/backend/backend.h"

// A CPU back end with its arithmetic replaced. It has no KV cache and does not sample.
struct backend *reference_open(enum dtype dtype);
