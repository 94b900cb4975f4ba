// A checkpoint's shards, and whether their digests hold.
#pragma once

#include <jansson.h>

#include "common/base/memory.h"

// Reads every shard. Returns {"whole", "shards": [{"model", "version", "rank", "bytes", "fault"}]},
// where `fault` is null if the digests hold, or NULL if the checkpoint cannot be opened.
json_t *checkpoint_read_shards(const char *folder, struct error *error);

void checkpoint_view(struct buffer *page, const char *folder, json_t *contents);
