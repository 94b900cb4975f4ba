// Speaks the remotes' protocol, or fails to.
#include "tests/cluster/caller.h"

#include <stdio.h>
#include <zmq.h>

#include "common/base/clock.h"
#include "common/control/build.h"
#include "common/control/channel.h"
#include "tests/support/support.h"

enum { DEADLINE_SECONDS = 120 };

static struct job_key key_of(const char *key_file) {
    struct error error;
    struct job_key key;
    assert_ok(job_key_provide(scratch_path(key_file), &key, &error));
    return key;
}

const char *key_in(const char *key_file) {
    struct job_key key = key_of(key_file);
    const char *text = "";
    for (int i = 0; i < KEY_BYTES; i++)
        text = formatted("%s%02x", text, key.secret[i]);
    return text;
}

static const char *outcome_of(struct channel *channel) {
    const char *outcome = NULL;
    for (double deadline = clock_now() + DEADLINE_SECONDS; !outcome;) {
        struct message message;
        cr_assert(clock_now() < deadline, "the job does not answer");
        channel_wait(channel, NULL, -1, 0.01);
        if (channel_link(channel) == LINK_REFUSED)
            outcome = "refused";
        if (channel_receive(channel, NULL, &message, &(struct error){0}) != RECEIVED_MESSAGE)
            continue;

        if (message.type == MESSAGE_EXIT)
            outcome = formatted("%d %s", message.exit->status, message.exit->reason.message);
        else if (message.type != MESSAGE_PING)
            outcome = message_name(message.type);
        message_free(&message);
    }
    channel_close(channel);
    return outcome;
}

static struct channel call(const char *place, const struct job_key *key) {
    static int32_t calls;
    struct error error;
    struct channel channel;
    assert_ok(channel_call(&channel, place, key, (struct process_id){ROLE_REMOTE, calls++, 0},
                           DEADLINE_SECONDS, &error));
    return channel;
}

static const char *introduce(struct channel channel, const char *build, const char *device) {
    struct error error;
    struct remote_info info = {.host = "elsewhere", .node = NONE, .nodes = NONE};
    struct device_info *cpu = &info.devices[DEVICE_CPU];
    assert_ok(backend_probe(DEVICE_CPU, EVERY_DEVICE, cpu, &error));
    snprintf(info.build, sizeof info.build, "%s", build ? build : baton_build);
    if (device)
        snprintf(cpu->name, sizeof cpu->name, "%s", device);
    channel_send(&channel, NULL, &(struct message){.type = MESSAGE_REGISTER, .remote = &info});
    return outcome_of(&channel);
}

const char *call_as(const char *place, const char *key_file, const char *build,
                    const char *device) {
    struct job_key key = key_of(key_file);
    return introduce(call(place, &key), build, device);
}

const char *call_with_noise(const char *place, const char *key_file) {
    struct job_key key = key_of(key_file);
    struct channel channel = call(place, &key);
    zmq_send(channel.socket, "hello", 5, ZMQ_SNDMORE);
    zmq_send(channel.socket, "again", 5, 0);
    return outcome_of(&channel);
}

const char *call_without_curve(const char *place) {
    return introduce(call(place, NULL), NULL, NULL);
}

const char *call_with_public_key(const char *place, const char *key_file,
                                 const char *own_key_file) {
    struct job_key job = key_of(key_file), own = key_of(own_key_file);
    struct channel channel = {.context = zmq_ctx_new()};
    channel.socket = zmq_socket(channel.context, ZMQ_DEALER);
    channel.monitor = zmq_socket(channel.context, ZMQ_PAIR);
    zmq_setsockopt(channel.socket, ZMQ_LINGER, &(int){0}, sizeof(int));
    zmq_setsockopt(channel.socket, ZMQ_ROUTING_ID, &(struct process_id){ROLE_REMOTE, NONE, 0},
                   sizeof(struct process_id));
    zmq_setsockopt(channel.socket, ZMQ_CURVE_SERVERKEY, job.public, KEY_BYTES);
    zmq_setsockopt(channel.socket, ZMQ_CURVE_PUBLICKEY, own.public, KEY_BYTES);
    zmq_setsockopt(channel.socket, ZMQ_CURVE_SECRETKEY, own.secret, KEY_BYTES);
    zmq_socket_monitor(channel.socket, "inproc://events",
                       ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_DISCONNECTED);
    cr_assert(zmq_connect(channel.monitor, "inproc://events") == 0 &&
              zmq_connect(channel.socket, place) == 0);
    return introduce(channel, NULL, NULL);
}
