// The ZAP handler.
#include "common/control/authenticator.h"

#include <string.h>
#include <zmq.h>

#include "common/base/memory.h"
#include "common/base/thread.h"

struct authenticator {
    void *socket; // the thread's
    pthread_t thread;
    uint8_t admitted[KEY_BYTES];
};

// A request is: version, number, domain, address, routing id, mechanism, the client's public key.
enum { FRAME_NUMBER = 1, FRAME_KEY = 6, REQUEST_FRAMES };

struct frame {
    char data[KEY_BYTES];
    int bytes;
};

// Returns false once the context is terminated.
static bool answer(const struct authenticator *authenticator) {
    struct frame request[REQUEST_FRAMES];
    for (struct frame *frame = request; frame < request + REQUEST_FRAMES; frame++) {
        frame->bytes = zmq_recv(authenticator->socket, frame->data, sizeof frame->data, 0);
        if (frame->bytes < 0)
            return false;
    }
    bool known = request[FRAME_KEY].bytes == KEY_BYTES &&
                 memcmp(request[FRAME_KEY].data, authenticator->admitted, KEY_BYTES) == 0;
    const struct frame reply[] = {{"1.0", 3},
                                  request[FRAME_NUMBER],
                                  known ? (struct frame){"200", 3} : (struct frame){"400", 3},
                                  {"", 0}, // a reason, a user and metadata
                                  {"", 0},
                                  {"", 0}};
    for (size_t i = 0; i < COUNT_OF(reply); i++)
        zmq_send(authenticator->socket, reply[i].data, reply[i].bytes,
                 i + 1 < COUNT_OF(reply) ? ZMQ_SNDMORE : 0);
    return true;
}

static void *serve(void *argument) {
    const struct authenticator *authenticator = argument;
    while (answer(authenticator))
        continue;
    zmq_close(authenticator->socket);
    return NULL;
}

struct authenticator *authenticator_open(void *context, const struct job_key *key) {
    struct authenticator *authenticator = NEW(struct authenticator, 1);
    memcpy(authenticator->admitted, key->public, KEY_BYTES);
    authenticator->socket = zmq_socket(context, ZMQ_REP);
    INVARIANT(zmq_bind(authenticator->socket, "inproc://zeromq.zap.01") == 0);
    INVARIANT(thread_start(&authenticator->thread, serve, authenticator) == 0);
    return authenticator;
}

void authenticator_close(struct authenticator *authenticator) {
    if (authenticator)
        pthread_join(authenticator->thread, NULL);
    free(authenticator);
}
