// The leader's connections to its outposts: further nodes, and attachments. Those that come by TCP
// outlast each start of a job and each job of a pipeline, so they wait as long as the leader lives.
#pragma once

#include "common/control/channel.h"

struct outpost {
    struct channel *channel;
    struct process_id id;
    struct introduction introduction;
    uint64_t posting; // numbers the one that it has been sent, or 0
    bool posted;      // it has answered that, so what it says now is not about an earlier one
    double silent_seconds;
    char loss[96]; // what has become of it, once it is given up: "has disconnected"
};

struct outposts {
    struct channel door; // TCP; closed unless the job listens
    int32_t nodes;
    bool networked; // other hosts can reach the door
    bool wanted;    // some job has work for an attachment
    ARRAY(struct outpost *) all;
    uint64_t postings;
    double checked;
};

// Takes what channel_receive gave, with NULL for a message that was unreadable. Returns the sender
// if the message is about its present posting. A signal that a node passes on is raised here.
struct outpost *outposts_receive(struct outposts *outposts, struct channel *channel,
                                 struct process_id peer, const struct message *message);

void outpost_send(struct outpost *outpost, const struct message *message);
void outpost_post(struct outposts *outposts, struct outpost *outpost,
                  const struct posting *posting);
// Has it exit with `status`, or CALL_AGAIN. `reason` is NULL for success.
void outpost_dismiss(struct outpost *outpost, int status, const struct error *reason);

// Asks each for its vitals, and gives up any that is disconnected, or silent for the time-out.
void outposts_check(struct outposts *outposts, double timeout_seconds);
// Removes one that has been given up, for the caller to free; or returns NULL.
struct outpost *outposts_take_lost(struct outposts *outposts);

// Ends all postings, and forgets the outposts that did not come by the door.
void outposts_relieve(struct outposts *outposts, double seconds);
// Dismisses them all, after a short wait for any node that has not called yet.
void outposts_close(struct outposts *outposts, int status, const struct error *reason);
