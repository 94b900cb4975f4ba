// The ZAP handler.
#include "common/control/gate.h"

#include <string.h>
#include <zmq.h>

#include "common/base/memory.h"
#include "common/base/thread.h"

struct gate {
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
static bool answer(const struct gate *gate) {
    struct frame request[REQUEST_FRAMES];
    for (struct frame *frame = request; frame < request + REQUEST_FRAMES; frame++) {
        frame->bytes = zmq_recv(gate->socket, frame->data, sizeof frame->data, 0);
        if (frame->bytes < 0)
            return false;
    }
    bool known = request[FRAME_KEY].bytes == KEY_BYTES &&
                 memcmp(request[FRAME_KEY].data, gate->admitted, KEY_BYTES) == 0;
    const struct frame reply[] = {{"1.0", 3},
                                  request[FRAME_NUMBER],
                                  known ? (struct frame){"200", 3} : (struct frame){"400", 3},
                                  {"", 0}, // a reason, a user and metadata
                                  {"", 0},
                                  {"", 0}};
    for (size_t i = 0; i < COUNT_OF(reply); i++)
        zmq_send(gate->socket, reply[i].data, reply[i].bytes,
                 i + 1 < COUNT_OF(reply) ? ZMQ_SNDMORE : 0);
    return true;
}

static void *keep(void *argument) {
    const struct gate *gate = argument;
    while (answer(gate))
        continue;
    zmq_close(gate->socket);
    return NULL;
}

struct gate *gate_open(void *context, const struct job_key *key) {
    struct gate *gate = NEW(struct gate, 1);
    memcpy(gate->admitted, key->public, KEY_BYTES);
    gate->socket = zmq_socket(context, ZMQ_REP);
    INVARIANT(zmq_bind(gate->socket, "inproc://zeromq.zap.01") == 0);
    INVARIANT(thread_start(&gate->thread, keep, gate) == 0);
    return gate;
}

void gate_close(struct gate *gate) {
    if (gate)
        pthread_join(gate->thread, NULL);
    free(gate);
}
