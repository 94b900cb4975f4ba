// Where the processes of one job meet: a private folder of sockets, and the status board that is
// named after it. Nothing else that a job makes has a name outside its output folder.
#pragma once

#include <sys/un.h>

#include "common/base/error.h"
#include "common/control/process.h"

struct rendezvous {
    char folder[80];   // leaves room in a socket's address for the names below
    char control[104]; // an endpoint
    char board[32];
};

// Makes a new folder of mode 0700 under TMPDIR.
bool rendezvous_create(struct rendezvous *rendezvous, struct error *error);
// Fails if `folder` cannot be one that rendezvous_create made.
bool rendezvous_find(struct rendezvous *rendezvous, const char *folder, struct error *error);

// Where a rank's `shardd` hands out the descriptors of its regions.
struct sockaddr_un rendezvous_shardd(const struct rendezvous *rendezvous, int32_t rank);

// The file through which a replica on this host gets its weights.
struct pieces_path {
    char text[104];
};
struct pieces_path rendezvous_pieces(const struct rendezvous *rendezvous, int32_t replica);

// Removes the folder, its sockets and the board. Several processes may do it at once, and a signal
// handler may.
void rendezvous_remove(const struct rendezvous *rendezvous);
