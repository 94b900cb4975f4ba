// Keeps records on disk, where the page cache decides how much of them stays in memory.
#include "coordinator/data/spool.h"

#include <fcntl.h>
#include <unistd.h>

#include "common/base/file.h"

// Not /tmp, which is often memory.
static const char *spool_folder(void) {
    const char *folder = getenv("TMPDIR");
    return folder && *folder ? folder : "/var/tmp";
}

static bool cannot_write(struct error *error) {
    error_system(error, "cannot write a temporary copy of the data in %s", spool_folder());
    return error_hint(error, "set TMPDIR to a folder with room for three times the data");
}

bool spool_open(struct spool *spool, struct error *error) {
    char *path = path_join(spool_folder(), "baton-data-XXXXXX");
    int descriptor = mkostemp(path, O_CLOEXEC);
    bool ok = descriptor >= 0 || cannot_write(error);
    *spool = (struct spool){.file = ok ? fdopen(descriptor, "wb") : NULL};
    if (ok) {
        INVARIANT(spool->file);
        unlink(path);
    }
    free(path);
    return ok;
}

void spool_close(struct spool *spool) {
    if (spool->file)
        fclose(spool->file);
    spool->file = NULL;
}

bool spool_append(struct spool *spool, const void *data, size_t bytes, struct extent *extent,
                  struct error *error) {
    *extent = (struct extent){spool->bytes, (int64_t)bytes};
    spool->bytes += (int64_t)bytes;
    return fwrite(data, 1, bytes, spool->file) == bytes || cannot_write(error);
}

bool spool_flush(struct spool *spool, struct error *error) {
    return fflush(spool->file) == 0 || cannot_write(error);
}

char *spool_read(const struct spool *spool, struct extent extent, struct error *error) {
    char *record = memory_new(extent.bytes + 1, 1);
    if (pread(fileno(spool->file), record, extent.bytes, extent.offset) == extent.bytes)
        return record;
    error_system(error, "cannot read the temporary copy of the data in %s", spool_folder());
    free(record);
    return NULL;
}
