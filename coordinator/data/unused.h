// Names what a row says, in some common format, that the job does not use.
#pragma once

#include "coordinator/data/row.h"

// Adds to the row's notices. What would make the row mean something else, such as an image, is an
// error, unless the rules are lenient.
bool unused_check(const json_t *columns, const struct row_rules *rules, struct row *row,
                  struct error *error);
