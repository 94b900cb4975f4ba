// Messages over ZeroMQ, between the coordinator and each worker. Sending never blocks or fails: a
// peer that is gone is the supervisor's to notice, since ZeroMQ does not report one.
#pragma once

#include "common/control/message.h"
#include "common/control/process.h"

struct channel {
    void *context, *socket;
    bool listening;
};

bool channel_listen(struct channel *channel, const char *path, struct error *error);
bool channel_connect(struct channel *channel, const char *path, struct process_id self,
                     struct error *error);
void channel_close(struct channel *channel);

// `peer` is for the listening end; the other passes NULL.
void channel_send(struct channel *channel, const struct process_id *peer,
                  const struct message *message);

enum receipt { RECEIVED_NOTHING, RECEIVED_MESSAGE, RECEIVED_ERROR };

// Does not block. The caller frees the message.
enum receipt channel_receive(struct channel *channel, struct process_id *peer,
                             struct message *message, struct error *error);

enum { MAX_WATCHED = 4 };

// Waits for a message, for one of `descriptors` to be readable, or for the time to pass. Returns
// the readable ones, as bits. A negative descriptor is ignored.
unsigned channel_wait(struct channel *channel, const int *descriptors, int count, double seconds);
