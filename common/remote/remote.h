// The life of a remote: it calls the leader, does as it is told, and calls again whenever the
// connection is lost. common/control/remote_protocol.h says what one is.
#pragma once

#include "common/remote/uplink.h"

struct remote_options {
    struct leader_location leader;
    int32_t node, nodes;         // NONE for an attachment
    struct device_range devices; // that its workers will use
};

// Returns the exit status, which is the leader's if the job has ended. Takes over the signals: a
// node passes them on to the leader, and an attachment leaves.
int remote_run(const struct remote_options *options, struct error *error);
