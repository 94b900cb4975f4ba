// Reads and writes shards, a block at a time.
#include "common/checkpoint/shard.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "common/base/memory.h"
#include "common/base/number.h"

enum {
    BLOCK_BYTES = SHARD_BLOCK_VALUES * sizeof(float) + sizeof(uint64_t),
    BLOCKS_IN_A_SYNC = 256 // so that the last sync is too short to be taken for a hang
};

static char *path_of(const struct shard *shard) {
    return text_format("%s/%s.%d.shard", shard->folder, shard->model, shard->rank);
}

static int64_t values_in(const struct shard *shard, int64_t block) {
    return smaller(SHARD_BLOCK_VALUES, shard->values - block * SHARD_BLOCK_VALUES);
}

static uint64_t digest_of(const struct shard *shard, int64_t block, const float *values) {
    int64_t place[] = {shard->rank, block};
    uint64_t seed =
        XXH3_64bits_withSeed(shard->model, strlen(shard->model), shard->manifest_digest);
    seed = XXH3_64bits_withSeed(place, sizeof place, seed);
    return XXH3_64bits_withSeed(values, values_in(shard, block) * sizeof(float), seed);
}

bool shard_check(const struct shard *shard, struct error *error) {
    char *path = path_of(shard);
    int64_t bytes = 4 * shard->values + 8 * divide_up(shard->values, SHARD_BLOCK_VALUES);
    struct stat status;
    bool ok = stat(path, &status) == 0 || error_system(error, "cannot read %s", path);
    if (ok && status.st_size != bytes)
        ok = error_set(error, "%s has %lld bytes, and should have %lld", path,
                       (long long)status.st_size, (long long)bytes);
    free(path);
    return ok;
}

static bool read_block(const struct shard *shard, FILE *file, int64_t block, float *values) {
    size_t count = values_in(shard, block);
    uint64_t digest;
    return fseeko(file, block * BLOCK_BYTES, SEEK_SET) == 0 &&
           fread(values, sizeof(float), count, file) == count &&
           fread(&digest, sizeof digest, 1, file) == 1 && digest == digest_of(shard, block, values);
}

bool shard_read(const struct shard *shard, int64_t first, int64_t count, float *to,
                struct error *error) {
    INVARIANT(first >= 0 && first + count <= shard->values);
    char *path = path_of(shard);
    float *values = NEW(float, SHARD_BLOCK_VALUES);
    FILE *file = fopen(path, "rbe");
    bool ok = file || error_system(error, "cannot read %s", path);
    for (int64_t done = 0; ok && done < count;) {
        int64_t block = (first + done) / SHARD_BLOCK_VALUES;
        int64_t skipped = (first + done) % SHARD_BLOCK_VALUES;
        int64_t taken = smaller(count - done, SHARD_BLOCK_VALUES - skipped);
        ok = read_block(shard, file, block, values);
        if (!ok && ferror(file))
            error_system(error, "cannot read %s", path);
        else if (!ok)
            error_set(error, "%s does not match its digest: it or checkpoint.json has changed",
                      path);
        else if (to)
            memcpy(to + done, values + skipped, taken * sizeof(float));
        done += taken;
    }
    if (file)
        fclose(file);
    free(values);
    free(path);
    return ok;
}

static bool write_block(const struct shard *shard, FILE *file, int64_t block, const float *values) {
    size_t count = values_in(shard, block);
    uint64_t digest = digest_of(shard, block, values);
    bool sync =
        (block + 1) % BLOCKS_IN_A_SYNC == 0 || (block + 1) * SHARD_BLOCK_VALUES >= shard->values;
    return fwrite(values, sizeof(float), count, file) == count &&
           fwrite(&digest, sizeof digest, 1, file) == 1 &&
           (!sync || (fflush(file) == 0 && fsync(fileno(file)) == 0));
}

bool shard_write(const struct shard *shard, shard_filler *fill, void *context,
                 struct error *error) {
    char *path = path_of(shard);
    float *values = NEW(float, SHARD_BLOCK_VALUES);
    FILE *file = fopen(path, "wbe");
    bool ok = file || error_system(error, "cannot write %s", path);
    for (int64_t block = 0; ok && block * SHARD_BLOCK_VALUES < shard->values; block++)
        ok = fill(context, values_in(shard, block), values, error) &&
             (write_block(shard, file, block, values) ||
              error_system(error, "cannot write %s", path));
    if (file)
        fclose(file);
    free(values);
    free(path);
    return ok;
}
