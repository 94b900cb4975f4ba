// The type of a YAML scalar, by the core schema of YAML 1.2. libyaml leaves every scalar as text.
#pragma once

#include <jansson.h>

#include "common/base/error.h"

// `tag` is NULL if the scalar has none, and a scalar is `plain` without quotes, | or >.
json_t *yaml_scalar(const char *text, const char *tag, bool plain, struct error *error);

bool yaml_refuse_tag(const char *tag, struct error *error);
