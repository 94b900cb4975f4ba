// The weight files of a folder, whatever their format: which tensors they hold, and where.
#pragma once

#include "common/base/dtype.h"
#include "common/base/memory.h"

enum {
    MAX_STORED_DIMENSIONS = 8,
    MAX_STORED_FILES = 512,
    MAX_STORED_TENSORS = 1 << 16, // in a pickle
    MAX_HEADER_BYTES = 16 << 20   // of a safetensors header or a pickle
};

struct stored_file {
    char *path;
    int descriptor;
    int64_t bytes;
};

enum stored_order { STORED_BY_ROWS, STORED_BY_COLUMNS, STORED_SCATTERED };

// Unless its dtype is DTYPE_COUNT or it is scattered, all of its data is known to be in the file.
struct stored_tensor {
    char *name;
    const struct stored_file *file;
    int64_t offset;      // in bytes
    enum dtype dtype;    // DTYPE_COUNT for any other type
    char type_name[24];  // as the file spells it
    int64_t other_bytes; // its size if it has another type and the format says; else 0
    int32_t dimensions;
    int64_t sizes[MAX_STORED_DIMENSIONS];
    enum stored_order order;
    struct stored_nf4 *nf4; // unless NULL, the data at `offset` is codes: see bitsandbytes.h
};

// Empty when zeroed.
struct catalog {
    ARRAY(struct stored_file *) files;
    ARRAY(struct stored_tensor) tensors;
};

enum catalog_kind { CATALOG_MODEL, CATALOG_ADAPTER, CATALOG_CARRIED };

#define CARRIED_FILE "model-carried.safetensors" // see carried.h

// The names that a folder's weights can have, the preferred one first. NULL past the last.
const char *catalog_file_name(size_t index);

bool catalog_is_in(const char *folder, enum catalog_kind kind);

// The catalog needs closing even if this fails.
bool catalog_open(struct catalog *catalog, const char *folder, enum catalog_kind kind,
                  struct error *error);
void catalog_close(struct catalog *catalog);

bool stored_read(const struct stored_file *file, int64_t offset, int64_t bytes, void *to,
                 struct error *error);

// `offset` counts from the start of the tensor's values.
bool stored_tensor_read(const struct stored_tensor *tensor, int64_t offset, int64_t bytes, void *to,
                        struct error *error);
void stored_tensor_free(struct stored_tensor *tensor);

// Fails, saying that the file is cut off, unless it has these bytes.
bool stored_check(const struct stored_file *file, int64_t offset, int64_t bytes,
                  struct error *error);

// -1 if a size is negative or the product is past any real tensor's.
int64_t stored_elements(const struct stored_tensor *tensor);
int64_t stored_bytes(const struct stored_tensor *tensor); // -1 if that is not known

bool stored_is_zero(const struct stored_tensor *tensor, bool *zero, struct error *error);

// Whether two tensors have the same shape and values, whatever their types. Either may be NULL.
bool stored_equal(const struct stored_tensor *one, const struct stored_tensor *other, bool *equal,
                  struct error *error);
