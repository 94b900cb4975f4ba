// Compiles the regular expressions of tokenizer.json, which are written for Oniguruma, with PCRE2.
#pragma once

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "common/base/error.h"

// A `literal` pattern matches itself. Syntax that the two libraries read differently is translated
// or refused by name.
pcre2_code *pattern_compile(const char *source, bool literal, struct error *error);
