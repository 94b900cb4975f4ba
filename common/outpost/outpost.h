// The life of an outpost: it calls the leader, does as it is told, and calls again whenever the
// connection is lost. common/control/posting.h says what one is.
#pragma once

#include "common/outpost/uplink.h"

struct outpost_options {
    struct whereabouts leader;
    int32_t node, nodes; // NONE for an attachment
    int32_t device;      // or ANY_DEVICE
};

// Returns the exit status, which is the leader's if the job has ended. Takes over the signals: a
// node passes them on to the leader, and an attachment leaves.
int outpost_run(const struct outpost_options *options, struct error *error);
