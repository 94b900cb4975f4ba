// Writes a model as a Hugging Face folder, or its adapters as a PEFT one.
#pragma once

#include "shardd/holding.h"

// Every rank takes part in gathering the units, and rank 0 writes them.
bool export_model(const struct holdings *holdings, const struct export_request *request,
                  struct error *error);
