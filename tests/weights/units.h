// What the tests of model folders share.
#pragma once

#include "common/base/file.h"
#include "common/weights/catalog.h"
#include "common/weights/reader.h"
#include "common/weights/writer.h"
#include "tests/support/support.h"

const char *model_folder(const char *name);       // in tests/fixtures/models
const char *weights_folder(const char *name);     // in tests/fixtures/weights
struct model_shape model_shape(const char *name); // with a scalar head if it is a reward model

// A whole unit, read over garbage. The caller frees it.
void *read_unit(const struct weights_reader *reader, const struct layout *layout, int32_t unit);

void assert_same_units(const char *folder, const char *other, const struct model_shape *shape,
                       enum dtype dtype);

// Asserts that two folders have the same names, types, shapes and bytes.
void assert_same_tensors(const char *folder, const char *other, enum catalog_kind kind);

// Writes all of the reader's units, last first, passing them in `dtype`. Closes the reader.
void export_units(struct weights_reader *reader, const struct weights_export *export,
                  enum dtype dtype);

// Copies a JSON file into the scratch folder with the members of the object `changes`, in which
// single quotes stand for double ones.
void copy_with_changes(const char *folder, const char *file, const char *changes);
// Copies a file's first `bytes` bytes there, or with a negative count all but its last.
void copy_file(const char *folder, const char *file, int64_t bytes);

// Asserts a key's value, as compact JSON in that same notation; "" for a missing key.
void assert_setting(const char *folder, const char *file, const char *key, const char *value);
