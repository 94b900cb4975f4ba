// Names, makes and removes a job's rendezvous.
#include "common/control/rendezvous.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/base/text.h"

#define PREFIX "/baton-"
#define TEMPLATE PREFIX "XXXXXX"

bool rendezvous_create(struct rendezvous *rendezvous, struct error *error) {
    // A batch system's TMPDIR can be too long for the address of a socket.
    const char *parent = getenv("TMPDIR");
    if (!parent || parent[0] != '/' || strlen(parent) + sizeof TEMPLATE > sizeof rendezvous->folder)
        parent = "/tmp";
    char *folder = text_format("%s" TEMPLATE, parent);
    bool ok = mkdtemp(folder) ? rendezvous_find(rendezvous, folder, error)
                              : error_system(error, "cannot create a folder in %s", parent);
    free(folder);
    return ok;
}

bool rendezvous_find(struct rendezvous *rendezvous, const char *folder, struct error *error) {
    const char *name = strrchr(folder, '/');
    if (!name || strlen(name) != strlen(TEMPLATE) || !text_starts_with(name, PREFIX) ||
        strlen(folder) >= sizeof rendezvous->folder)
        return error_set(error, "%s is not the socket folder of a job", folder);
    snprintf(rendezvous->folder, sizeof rendezvous->folder, "%s", folder);
    snprintf(rendezvous->control, sizeof rendezvous->control, "ipc://%s/control",
             rendezvous->folder);
    snprintf(rendezvous->board, sizeof rendezvous->board, "%s.board",
             name); // TMPDIR may be /dev/shm
    return true;
}

struct sockaddr_un rendezvous_shardd(const struct rendezvous *rendezvous, int32_t rank) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/shardd.%d", rendezvous->folder, rank);
    return address;
}

struct pieces_path rendezvous_pieces(const struct rendezvous *rendezvous, int32_t replica) {
    struct pieces_path path;
    snprintf(path.text, sizeof path.text, "%s/pieces.%d", rendezvous->folder, replica);
    return path;
}

void rendezvous_remove(const struct rendezvous *rendezvous) {
    shm_unlink(rendezvous->board);
    int folder = open(rendezvous->folder, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (folder < 0)
        return;
    _Alignas(struct dirent64) char entries[4096]; // readdir would allocate
    ssize_t bytes;
    while ((bytes = getdents64(folder, entries, sizeof entries)) > 0) {
        for (ssize_t at = 0; at < bytes; at += ((struct dirent64 *)(entries + at))->d_reclen)
            unlinkat(folder, ((struct dirent64 *)(entries + at))->d_name, 0);
    }
    close(folder);
    rmdir(rendezvous->folder);
}
