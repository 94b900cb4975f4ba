// The interface of libbaton-arrow.so, which reads files with Apache Arrow's C++ libraries. It is a
// module of its own so that only the jobs that read such a file load those.
#pragma once

#include <jansson.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "common/base/error.h"

struct arrow_request {
    const char *path;
    bool is_parquet;
    size_t max_row_bytes; // a longer row is cut short, somewhere past this
    // Takes a row as the text of a JSON object, with its type as source.h describes it. Returning
    // false ends the reading, which is no failure.
    bool (*take)(void *context, const char *json, size_t bytes, const json_t *type);
    void *context;
};

typedef bool arrow_reader(const struct arrow_request *request, struct error *error);
__attribute__((visibility("default"))) arrow_reader baton_arrow_read;

#ifdef __cplusplus
}
#endif
