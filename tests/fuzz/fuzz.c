// The steps that several fuzz targets take.
#include "tests/fuzz/fuzz.h"

#include <stdio.h>

#include "common/base/file.h"
#include "common/weights/catalog.h"
#include "coordinator/data/columns.h"
#include "coordinator/data/row.h"
#include "coordinator/data/source.h"

void fuzz_write(const char *path, const void *data, size_t bytes) {
    struct error error;
    INVARIANT(folder_make(FUZZ_FOLDER, &error));
    remove(path); // some file systems flush a file that is truncated and written again
    FILE *file = fopen(path, "wbe");
    INVARIANT(file && fwrite(data, 1, bytes, file) == bytes && fclose(file) == 0);
}

void fuzz_weights(const char *path, const uint8_t *data, size_t bytes) {
    fuzz_write(path, data, bytes);
    struct error error;
    struct catalog catalog = {0};
    bool ok = catalog_open(&catalog, FUZZ_FOLDER, CATALOG_MODEL, &error);
    for (size_t i = 0; ok && i < catalog.tensors.count; i++) {
        const struct stored_tensor *tensor = &catalog.tensors.items[i];
        if (tensor->dtype == DTYPE_COUNT || tensor->order == STORED_SCATTERED)
            continue;
        int64_t stored = stored_elements(tensor) * dtype_bytes(tensor->dtype);
        INVARIANT(stored >= 0 && tensor->offset >= 0 && tensor->offset + stored <= (int64_t)bytes);
    }
    catalog_close(&catalog);
    remove(path); // the folder's other format must not find it
}

static bool take_row(struct source *source, const char *json, size_t bytes, int64_t place,
                     struct error *error) {
    json_t *columns = source_parse(json, bytes, error);
    bool ok = columns && columns_rename(columns, NULL, error);
    for (enum row_use use = USE_SFT; ok && use <= USE_SCORE; use++) {
        struct row_rules rules = {.use = use, .chat = place % 2 ? SWITCH_ON : SWITCH_OFF};
        struct row row = {0};
        row_read(columns, &rules, &row, error);
        row_free(&row);
    }
    json_decref(columns);
    return ok || source_blame(source->path, place, error);
}

void fuzz_rows(const char *path, const uint8_t *data, size_t bytes) {
    fuzz_write(path, data, bytes);
    struct error error;
    json_t *known = columns_known(NULL, NULL);
    source_read(&(struct source){.path = path, .known_columns = known, .take = take_row}, &error);
    json_decref(known);
}
