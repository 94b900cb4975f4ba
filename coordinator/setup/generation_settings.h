// Names what a model's generation_config.json asks for, and the job's sampling does not do.
#pragma once

#include "coordinator/setup/model_files.h"

void generation_settings_check(const struct model_search *search, const json_t *generation);
