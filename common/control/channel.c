// A ROUTER socket at the listening end, and at the other a DEALER whose routing id is its process
// id.
#include "common/control/channel.h"

#include <string.h>
#include <zmq.h>

#include "common/base/text.h"
#include "common/control/authenticator.h"

#define MONITOR "inproc://monitor"

enum { HEARTBEAT_MILLISECONDS = 500, LINGER_MILLISECONDS = 1000, NEVER_MILLISECONDS = 1 << 29 };

static void set(struct channel *channel, int option, int value) {
    zmq_setsockopt(channel->socket, option, &value, sizeof value);
}

static void open_socket(struct channel *channel, const char *endpoint,
                        const struct process_id *self) {
    *channel = (struct channel){.context = zmq_ctx_new(), .listening = !self};
    channel->socket = zmq_socket(channel->context, self ? ZMQ_DEALER : ZMQ_ROUTER);
    set(channel, ZMQ_LINGER, 0);
    set(channel, ZMQ_SNDHWM, 0); // no limit
    set(channel, ZMQ_RCVHWM, 0);
    set(channel, ZMQ_IPV6, strchr(endpoint, '[') != NULL);
    zmq_setsockopt(channel->socket, ZMQ_MAXMSGSIZE, &(int64_t){MAX_MESSAGE_BYTES}, sizeof(int64_t));
    if (self)
        zmq_setsockopt(channel->socket, ZMQ_ROUTING_ID, self, sizeof *self);
    else
        set(channel, ZMQ_ROUTER_MANDATORY, true);
}

static bool set_key(struct channel *channel, int option, const uint8_t *half) {
    return zmq_setsockopt(channel->socket, option, half, KEY_BYTES) == 0;
}

static bool give_up(struct channel *channel, const char *doing, const char *endpoint,
                    struct error *error) {
    error_set(error, "cannot %s %s: %s", doing, endpoint, zmq_strerror(zmq_errno()));
    channel_close(channel);
    return false;
}

bool channel_listen(struct channel *channel, const char *endpoint, const struct job_key *key,
                    struct error *error) {
    INVARIANT(key || text_starts_with(endpoint, "ipc:"));
    open_socket(channel, endpoint, NULL);
    if (key && channel->socket) {
        channel->authenticator = authenticator_open(channel->context, key);
        set(channel, ZMQ_CURVE_SERVER, true);
        set(channel, ZMQ_LINGER, LINGER_MILLISECONDS);
    }
    return ((!key || set_key(channel, ZMQ_CURVE_SECRETKEY, key->secret)) &&
            zmq_bind(channel->socket, endpoint) == 0) ||
           give_up(channel, "listen at", endpoint, error);
}

bool channel_connect(struct channel *channel, const char *endpoint, struct process_id self,
                     struct error *error) {
    open_socket(channel, endpoint, &self);
    return zmq_connect(channel->socket, endpoint) == 0 ||
           give_up(channel, "connect to", endpoint, error);
}

bool channel_call(struct channel *channel, const char *endpoint, const struct job_key *key,
                  struct process_id self, double timeout_seconds, struct error *error) {
    open_socket(channel, endpoint, &self);
    set(channel, ZMQ_HEARTBEAT_IVL, HEARTBEAT_MILLISECONDS);
    set(channel, ZMQ_HEARTBEAT_TIMEOUT, (int)(1000 * timeout_seconds));
    set(channel, ZMQ_HANDSHAKE_IVL, (int)(1000 * timeout_seconds));
    // Turning reconnection off would discard the peer's last messages along with the connection.
    set(channel, ZMQ_RECONNECT_IVL, NEVER_MILLISECONDS);
    channel->monitor = zmq_socket(channel->context, ZMQ_PAIR);
    int events = ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_DISCONNECTED | ZMQ_EVENT_CONNECT_RETRIED;
    bool keyed = !key || (set_key(channel, ZMQ_CURVE_SERVERKEY, key->public) &&
                          set_key(channel, ZMQ_CURVE_PUBLICKEY, key->public) &&
                          set_key(channel, ZMQ_CURVE_SECRETKEY, key->secret));
    return (keyed && zmq_socket_monitor(channel->socket, MONITOR, events) == 0 &&
            zmq_connect(channel->monitor, MONITOR) == 0 &&
            zmq_connect(channel->socket, endpoint) == 0) ||
           give_up(channel, "connect to", endpoint, error);
}

void channel_close(struct channel *channel) {
    if (channel->monitor) {
        zmq_socket_monitor(channel->socket, NULL, 0);
        zmq_close(channel->monitor);
    }
    if (channel->socket)
        zmq_close(channel->socket);
    while (channel->context && zmq_ctx_term(channel->context) != 0 && zmq_errno() == EINTR)
        continue;
    authenticator_close(channel->authenticator);
    *channel = (struct channel){0};
}

enum link channel_link(struct channel *channel) {
    uint16_t event;
    while (channel->link <= LINK_UP &&
           zmq_recv(channel->monitor, &event, sizeof event, ZMQ_DONTWAIT) >= 0) {
        zmq_recv(channel->monitor, NULL, 0, ZMQ_DONTWAIT); // the endpoint
        if (event == ZMQ_EVENT_HANDSHAKE_SUCCEEDED)
            channel->link = LINK_UP;
        else if (event == ZMQ_EVENT_DISCONNECTED && channel->link == LINK_CALLING)
            channel->link = LINK_REFUSED;
        else
            channel->link = LINK_BROKEN;
    }
    return channel->link;
}

char *channel_endpoint(const struct channel *channel) {
    char endpoint[256] = "";
    zmq_getsockopt(channel->socket, ZMQ_LAST_ENDPOINT, endpoint, &(size_t){sizeof endpoint});
    return text_copy(endpoint);
}

static bool send_frame(struct channel *channel, const void *data, size_t bytes, int flags) {
    while (zmq_send(channel->socket, data, bytes, flags | ZMQ_DONTWAIT) < 0)
        if (zmq_errno() != EINTR)
            return false;
    return true;
}

bool channel_send(struct channel *channel, const struct process_id *peer,
                  const struct message *message) {
    if (channel->listening && !send_frame(channel, peer, sizeof *peer, ZMQ_SNDMORE))
        return false;
    struct buffer bytes = {0};
    message_encode(message, &bytes);
    bool sent = send_frame(channel, bytes.data, bytes.bytes, 0);
    buffer_free(&bytes);
    return sent;
}

// The frames of one message arrive together.
static bool next_frame(struct channel *channel, zmq_msg_t *frame) {
    while (zmq_msg_recv(frame, channel->socket, ZMQ_DONTWAIT) < 0)
        if (zmq_errno() != EINTR)
            return false;
    return true;
}

enum receipt channel_receive(struct channel *channel, struct process_id *peer,
                             struct message *message, struct error *error) {
    zmq_msg_t frame;
    zmq_msg_init(&frame);
    enum receipt receipt = RECEIVED_NOTHING;
    if (channel->socket && next_frame(channel, &frame)) {
        bool ok = true;
        if (channel->listening) {
            *peer = (struct process_id){0};
            ok = zmq_msg_size(&frame) == sizeof *peer;
            if (ok)
                memcpy(peer, zmq_msg_data(&frame), sizeof *peer);
            ok &= next_frame(channel, &frame);
        }
        while (zmq_msg_more(&frame) && next_frame(channel, &frame))
            ok = false;
        ok = ok ? message_decode(zmq_msg_data(&frame), zmq_msg_size(&frame), message, error)
                : error_set(error, "a message on the control socket is not Baton's");
        receipt = ok ? RECEIVED_MESSAGE : RECEIVED_ERROR;
    }
    zmq_msg_close(&frame);
    return receipt;
}

bool channel_wait(struct channel *channel, struct channel *other, int descriptor, double seconds) {
    zmq_pollitem_t items[] = {
        {.fd = descriptor, .events = ZMQ_POLLIN},
        {.socket = channel->socket, .fd = -1, .events = ZMQ_POLLIN},
        {.socket = other ? other->socket : NULL, .fd = -1, .events = ZMQ_POLLIN}};
    return zmq_poll(items, COUNT_OF(items), (long)(seconds * 1000)) > 0 && items[0].revents;
}
