// A remote's connection to its leader: finds it, calls it, and decides when to stop trying.
#pragma once

#include "common/control/channel.h"
#include "common/remote/address.h"

// Where the leader is: in `folder` on this host, or else at `address`.
struct leader_location {
    const char *folder;
    struct address address;
    const char *key_file;
    double timeout_seconds; // of silence, after which a call is over
    double first_seconds;   // how long to try, if it has never answered
    double away_seconds;    // and if it may be alive, but cannot be reached
};

struct uplink {
    const struct leader_location *leader;
    struct channel channel;
    bool answered;  // ever
    double reached; // when a call last stood, or else when this began
};

enum outcome {
    OUTCOME_NONE, // yet
    OUTCOME_CALLED,
    OUTCOME_FINISHED, // the job is
    OUTCOME_FAILED
};

void uplink_init(struct uplink *uplink, const struct leader_location *leader);

// One attempt. The caller closes the channel of a call. `error` says why there is none yet, too.
enum outcome uplink_call(struct uplink *uplink, struct error *error);

// Does not block. A call is over once `*over` is set; an error means that there is no use in
// another.
enum receipt uplink_receive(struct uplink *uplink, struct message *message, bool *over,
                            struct error *error);
