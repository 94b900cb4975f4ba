// A shard: one file of fp32 values, little-endian, in blocks that are each followed by their 64-bit
// XXH3 digest. The digest is seeded with the manifest's digest, the file's name and the block's
// number, so a block counts only in its own place.
#pragma once

#include <stdint.h>

#include "common/base/error.h"

enum { SHARD_BLOCK_VALUES = 1 << 18 };

struct shard {
    const char *folder, *model;
    int32_t rank;
    uint64_t manifest_digest;
    int64_t values;
};

// Looks only at the file's size.
bool shard_check(const struct shard *shard, struct error *error);

// Checks every block that it touches. `to` may be NULL, to do nothing else.
bool shard_read(const struct shard *shard, int64_t first, int64_t count, float *to,
                struct error *error);

// Puts the next `count` values of the shard at `to`.
typedef bool shard_filler(void *context, int64_t count, float *to, struct error *);

// Returns once the file is on the disk.
bool shard_write(const struct shard *shard, shard_filler *fill, void *context, struct error *error);
