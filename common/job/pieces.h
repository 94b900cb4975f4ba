// How a replica gets the generating model: as numbered pieces, the frozen ones first. So a new
// version replaces only the last of them, and the rest can take as many cycles as they need.
#pragma once

#include "common/job/job.h"

enum { PIECE_BYTES = 1 << 20 };

struct piece {
    int32_t store, unit;
    int64_t offset, bytes; // within the unit
};

int64_t pieces_count(const struct job *job);
struct piece pieces_find(const struct job *job, int64_t number);

// A copy has, or has been sent, the pieces below `count` of one version.
struct copied {
    int64_t version, count;
};

// Keeps what is still true of `version`.
void pieces_set_version(const struct job *job, struct copied *copied, int64_t version);
