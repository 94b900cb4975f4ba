// Links through /proc, since a hard link would have to lie on the job's own file system.
#include "coordinator/job/held_checkpoint.h"

#include <dirent.h>
#include <fcntl.h>
#include <unistd.h>

#include "common/base/file.h"

static bool hold_file(DIR *checkpoint, const char *name, const char *folder, held_files *files,
                      struct error *error) {
    int descriptor = openat(dirfd(checkpoint), name, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return error_system(error, "cannot read %s", name);
    ARRAY_PUSH(files, descriptor);
    char *target = text_format("/proc/%d/fd/%d", getpid(), descriptor);
    char *link = path_join(folder, name);
    bool ok = symlink(target, link) == 0 || error_system(error, "cannot make the link %s", link);
    free(link);
    free(target);
    return ok;
}

bool checkpoint_hold(const char *checkpoint, const char *folder, held_files *files,
                     struct error *error) {
    DIR *entries = opendir(checkpoint);
    if (!entries)
        return error_system(error, "cannot read %s", checkpoint);
    bool ok = folder_make(folder, error);
    for (const struct dirent *entry; ok && (entry = readdir(entries));)
        ok = entry->d_name[0] == '.' || hold_file(entries, entry->d_name, folder, files, error) ||
             error_context(error, "%s", checkpoint);
    closedir(entries);
    // A checkpoint loses its name before any file, so one that still has it was whole.
    return ok && (path_exists(checkpoint) || error_set(error, "%s has been removed", checkpoint));
}

void checkpoint_release(held_files *files) {
    for (size_t i = 0; i < files->count; i++)
        close(files->items[i]);
    ARRAY_FREE(files);
}
