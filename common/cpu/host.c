// The host's memory.
#include "common/cpu/host.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/number.h"

// The tightest limit of `group` and the groups above it. Spoils `group`.
static int64_t group_limit(const char *mount, char *group, const char *name) {
    int64_t limit = INT64_MAX;
    for (char *end = strchr(group, '\0'); end; end = strrchr(group, '/')) {
        *end = '\0';
        char *path = text_format("%s%s/%s", mount, group, name);
        FILE *file = fopen(path, "re");
        free(path);
        if (!file)
            continue;
        char text[32];
        if (fgets(text, sizeof text, file) && strcmp(text, "max\n") != 0)
            limit = smaller(limit, strtoll(text, NULL, 10));
        fclose(file);
    }
    return limit;
}

int64_t host_memory_bytes(void) {
    static const struct {
        const char *marker, *mount, *name;
    } versions[] = {{"::", "/sys/fs/cgroup", "memory.max"},
                    {":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes"}};
    int64_t bytes = (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    FILE *groups = fopen("/proc/self/cgroup", "re");
    if (!groups)
        return bytes;
    for (char line[4096]; fgets(line, sizeof line, groups);) {
        line[strcspn(line, "\n")] = '\0';
        for (size_t i = 0; i < COUNT_OF(versions); i++) {
            char *group = strstr(line, versions[i].marker);
            if (!group)
                continue;
            group += strlen(versions[i].marker);
            bytes = smaller(bytes, group_limit(versions[i].mount, group, versions[i].name));
        }
    }
    fclose(groups);
    return bytes;
}

bool host_shared_extend(int descriptor, int64_t offset, int64_t bytes, struct error *error) {
    // What cannot fit is refused without filling the space that other processes are using.
    struct statvfs space;
    bool limited = fstatvfs(descriptor, &space) == 0 && space.f_blocks > 0;
    int status = limited && (uint64_t)bytes / space.f_frsize > space.f_bavail ? ENOSPC : 0;
    // In pieces, since a signal makes the kernel give back all that the call has taken.
    const int64_t piece = 16 * MIB;
    for (int64_t done = 0; status == 0 && done < bytes; done += piece) {
        do
            status = posix_fallocate(descriptor, offset + done, smaller(piece, bytes - done));
        while (status == EINTR);
    }
    if (status == 0)
        return true;
    errno = status;
    error_system(error, "cannot take %lld MiB of shared memory in /dev/shm",
                 (long long)divide_up(bytes, MIB));
    return error_hint(error, "free some of /dev/shm or enlarge it; in a container, start it with a "
                             "larger --shm-size");
}

int host_shared_create(int64_t bytes, struct error *error) {
    char name[64];
    int descriptor;
    do {
        snprintf(name, sizeof name, "/baton-%d-%.9f", (int)getpid(), clock_now());
        descriptor = shm_open(name, O_RDWR | O_CREAT | O_EXCL, 0600);
    } while (descriptor < 0 && errno == EEXIST);
    if (descriptor < 0) {
        error_system(error, "cannot create shared memory in /dev/shm");
        error_hint(error, "check that /dev/shm is mounted, and that this user may write to it");
        return -1;
    }
    shm_unlink(name);
    if (host_shared_extend(descriptor, 0, bytes, error))
        return descriptor;
    close(descriptor);
    return -1;
}
