// A web page in one file: page.html, which has the style and draws curves, with data and a script.
#pragma once

#include <jansson.h>

#include "common/base/error.h"

// `script` finds `data` under that name, and builds the page's body from it.
bool page_write(const char *path, const char *script, const json_t *data, struct error *error);
