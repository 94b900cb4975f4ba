// The leader's connections to its remotes: further nodes, and attachments. Those that come by TCP
// outlast each start of a job and each job of a pipeline, so they wait as long as the leader lives.
#pragma once

#include "common/control/channel.h"

struct remote {
    struct channel *channel;
    struct process_id id;
    struct remote_info info;
    uint64_t assignment; // numbers the one that it has been sent, or 0
    bool assigned;       // it has answered that, so what it says now is not about an earlier one
    double silent_seconds;
    char loss[96]; // what has become of it, once it is given up: "has disconnected"
};

struct remotes {
    struct channel listener; // TCP; closed unless the job listens
    int32_t nodes;
    bool networked; // other hosts can reach the listener
    bool wanted;    // some job has work for an attachment
    ARRAY(struct remote *) all;
    uint64_t assignments;
    double checked;
};

// Takes what channel_receive gave, with NULL for a message that was unreadable. Returns the sender
// if the message is about its present assignment. A signal that a node passes on is raised here.
struct remote *remotes_receive(struct remotes *remotes, struct channel *channel,
                               struct process_id peer, const struct message *message);

void remote_send(struct remote *remote, const struct message *message);
void remote_assign(struct remotes *remotes, struct remote *remote,
                   const struct assignment *assignment);
// Has it exit with `status`, or RECONNECT. `reason` is NULL for success.
void remote_dismiss(struct remote *remote, int status, const struct error *reason);

// Asks each for its heartbeats, and gives up any that is disconnected, or silent for the time-out.
void remotes_check(struct remotes *remotes, double timeout_seconds);
// Removes one that has been given up, for the caller to free; or returns NULL.
struct remote *remotes_take_lost(struct remotes *remotes);

// Ends all assignments, and forgets the remotes that did not come by TCP.
void remotes_unassign(struct remotes *remotes, double seconds);
// Dismisses them all, after a short wait for any node that has not called yet.
void remotes_close(struct remotes *remotes, int status, const struct error *reason);
