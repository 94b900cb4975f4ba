// A ROUTER socket in the coordinator, and a DEALER in each worker whose routing id is its process
// id.
#include "common/control/channel.h"

#include <string.h>
#include <zmq.h>

static bool open_socket(struct channel *channel, const char *path, const struct process_id *self,
                        struct error *error) {
    *channel = (struct channel){.context = zmq_ctx_new(), .listening = !self};
    channel->socket = zmq_socket(channel->context, self ? ZMQ_DEALER : ZMQ_ROUTER);
    bool ok = channel->socket != NULL;
    if (ok) {
        int zero = 0;
        int64_t limit = MAX_MESSAGE_BYTES;
        zmq_setsockopt(channel->socket, ZMQ_LINGER, &zero, sizeof zero);
        zmq_setsockopt(channel->socket, ZMQ_SNDHWM, &zero, sizeof zero); // 0 is no limit
        zmq_setsockopt(channel->socket, ZMQ_RCVHWM, &zero, sizeof zero);
        zmq_setsockopt(channel->socket, ZMQ_MAXMSGSIZE, &limit, sizeof limit);
        if (self)
            zmq_setsockopt(channel->socket, ZMQ_ROUTING_ID, self, sizeof *self);
        char *endpoint = text_format("ipc://%s", path);
        ok = (self ? zmq_connect : zmq_bind)(channel->socket, endpoint) == 0;
        free(endpoint);
    }
    if (!ok) {
        error_set(error, "cannot open the socket %s: %s", path, zmq_strerror(zmq_errno()));
        channel_close(channel);
    }
    return ok;
}

bool channel_listen(struct channel *channel, const char *path, struct error *error) {
    return open_socket(channel, path, NULL, error);
}

bool channel_connect(struct channel *channel, const char *path, struct process_id self,
                     struct error *error) {
    return open_socket(channel, path, &self, error);
}

void channel_close(struct channel *channel) {
    if (channel->socket)
        zmq_close(channel->socket);
    if (channel->context)
        zmq_ctx_term(channel->context);
    *channel = (struct channel){0};
}

static void send_frame(struct channel *channel, const void *data, size_t bytes, int flags) {
    while (zmq_send(channel->socket, data, bytes, flags) < 0)
        INVARIANT(zmq_errno() == EINTR);
}

void channel_send(struct channel *channel, const struct process_id *peer,
                  const struct message *message) {
    struct buffer bytes = {0};
    message_encode(message, &bytes);
    if (channel->listening)
        send_frame(channel, peer, sizeof *peer, ZMQ_SNDMORE);
    send_frame(channel, bytes.data, bytes.bytes, 0);
    buffer_free(&bytes);
}

enum receipt channel_receive(struct channel *channel, struct process_id *peer,
                             struct message *message, struct error *error) {
    zmq_msg_t frame;
    zmq_msg_init(&frame);
    enum receipt receipt = RECEIVED_NOTHING;
    if (zmq_msg_recv(&frame, channel->socket, ZMQ_DONTWAIT) >= 0) {
        bool ok = true;
        if (channel->listening) {
            ok = zmq_msg_size(&frame) == sizeof *peer;
            if (ok)
                memcpy(peer, zmq_msg_data(&frame), sizeof *peer);
            ok = ok && zmq_msg_recv(&frame, channel->socket, ZMQ_DONTWAIT) >= 0;
        }
        ok = ok && !zmq_msg_more(&frame)
                 ? message_decode(zmq_msg_data(&frame), zmq_msg_size(&frame), message, error)
                 : error_set(error, "a message on the control socket is not Baton's");
        receipt = ok ? RECEIVED_MESSAGE : RECEIVED_ERROR;
    }
    zmq_msg_close(&frame);
    return receipt;
}

unsigned channel_wait(struct channel *channel, const int *descriptors, int count, double seconds) {
    INVARIANT(count <= MAX_WATCHED);
    zmq_pollitem_t items[MAX_WATCHED + 1];
    for (int i = 0; i < count; i++)
        items[i] = (zmq_pollitem_t){.fd = descriptors[i], .events = ZMQ_POLLIN};
    items[count] = (zmq_pollitem_t){.socket = channel->socket, .events = ZMQ_POLLIN};
    unsigned readable = 0;
    if (zmq_poll(items, count + 1, (long)(seconds * 1000)) > 0)
        for (int i = 0; i < count; i++)
            readable |= (unsigned)(items[i].revents != 0) << i;
    return readable;
}
