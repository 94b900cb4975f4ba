// Messages over ZeroMQ: between a worker and whoever started it, and between a remote and its
// leader. An endpoint is ipc://PATH in a private folder, with no key, or tcp://ADDRESS:PORT with
// one.
#pragma once

#include "common/control/key.h"
#include "common/control/message.h"

enum link { LINK_CALLING, LINK_UP, LINK_REFUSED, LINK_BROKEN };

struct channel {
    void *context, *socket;
    bool listening;
    struct authenticator *authenticator; // of one that listens with a key
    void *monitor;                       // of a call
    enum link link;
};

bool channel_listen(struct channel *channel, const char *endpoint, const struct job_key *key,
                    struct error *error);
// For a worker, which lives no longer than the listener.
bool channel_connect(struct channel *channel, const char *endpoint, struct process_id self,
                     struct error *error);
// One connection, which is never made again: so no message is lost without a word. It breaks when
// the other process, however busy, has not answered for the time-out.
bool channel_call(struct channel *channel, const char *endpoint, const struct job_key *key,
                  struct process_id self, double timeout_seconds, struct error *error);
void channel_close(struct channel *channel);

// How a call stands. Messages may be waiting although it is broken.
enum link channel_link(struct channel *channel);
// Where it listens, with the port that the system chose for port 0. The caller frees it.
char *channel_endpoint(const struct channel *channel);

// Never blocks. `peer` is for the listening end, which gets false if that one is not connected.
bool channel_send(struct channel *channel, const struct process_id *peer,
                  const struct message *message);

enum receipt { RECEIVED_NOTHING, RECEIVED_MESSAGE, RECEIVED_ERROR };

// Does not block. The caller frees the message.
enum receipt channel_receive(struct channel *channel, struct process_id *peer,
                             struct message *message, struct error *error);

// Waits for a message on either channel, for the descriptor to be readable, or for the time to
// pass. Returns whether it is readable. `other` may be NULL or closed, and `descriptor` -1.
bool channel_wait(struct channel *channel, struct channel *other, int descriptor, double seconds);
