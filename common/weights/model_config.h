// Writes the config.json and generation_config.json of an exported model.
#pragma once

#include "common/weights/writer.h"

bool model_config_write(const struct weights_export *export, struct error *error);
