// An unlinked temporary file of records: appended by one thread, then read by any.
#pragma once

#include <stdint.h>
#include <stdio.h>

#include "common/base/memory.h"

struct spool {
    FILE *file;
    int64_t bytes;
};

struct extent {
    int64_t offset, bytes;
};

bool spool_open(struct spool *spool, struct error *error);
void spool_close(struct spool *spool); // a zeroed one is fine

// The record can be read after the next spool_flush.
bool spool_append(struct spool *spool, const void *data, size_t bytes, struct extent *extent,
                  struct error *error);
bool spool_flush(struct spool *spool, struct error *error);

// The caller frees the record.
char *spool_read(const struct spool *spool, struct extent extent, struct error *error);
