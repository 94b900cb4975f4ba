// The table of remotes.
#include "coordinator/engine/remotes.h"

#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "common/base/clock.h"

static const double PING_SECONDS = 0.1, LATECOMER_SECONDS = 10;

static struct remote *find(const struct remotes *remotes, const struct channel *channel,
                           struct process_id peer) {
    for (size_t i = 0; i < remotes->all.count; i++) {
        struct remote *remote = remotes->all.items[i];
        if (remote->channel == channel && memcmp(&remote->id, &peer, sizeof peer) == 0)
            return remote;
    }
    return NULL;
}

static void add(struct remotes *remotes, struct remote remote, const struct remote_info *info) {
    struct remote_info *own = &remote.info;
    *own = *info;
    TERMINATE(own->build);
    TERMINATE(own->host);
    TERMINATE(own->devices[DEVICE_CPU].name);
    TERMINATE(own->devices[DEVICE_CUDA].name);
    TERMINATE(own->devices[DEVICE_CUDA].other_name);
    TERMINATE(own->gpu_trouble.message);
    ARRAY_PUSH(&remotes->all, memory_copy(&remote, sizeof remote));
}

struct remote *remotes_receive(struct remotes *remotes, struct channel *channel,
                               struct process_id peer, const struct message *message) {
    struct remote newcomer = {.channel = channel, .id = peer};
    struct remote *remote = find(remotes, channel, peer);
    if (!message) {
        // One that speaks another protocol cannot read this either, and tells its user so.
        struct error reason;
        error_set(&reason, "the job cannot read this program's messages");
        error_hint(&reason, "all the programs of a job must come from one build of Baton");
        remote_dismiss(remote ? remote : &newcomer, EXIT_BAD_INPUT, &reason);
        return NULL;
    }
    if (!remote && message->type == MESSAGE_REGISTER)
        add(remotes, newcomer, message->remote);
    if (!remote || remote->loss[0])
        return NULL;
    remote->silent_seconds = 0;
    if (message->type == MESSAGE_ASSIGNED) {
        remote->assigned = remote->assignment && message->request == remote->assignment;
    } else if (message->type == MESSAGE_SIGNAL) {
        int32_t number = *message->signal_number;
        raise(number == SIGUSR1 || number == SIGINT ? number : SIGTERM);
    } else if (remote->assigned) {
        return remote;
    }
    return NULL;
}

static void give_up(struct remote *remote, const char *loss) {
    if (!remote->loss[0])
        snprintf(remote->loss, sizeof remote->loss, "%s", loss);
}

void remote_send(struct remote *remote, const struct message *message) {
    if (!remote->loss[0] && !channel_send(remote->channel, &remote->id, message))
        give_up(remote, "has disconnected");
}

void remote_assign(struct remotes *remotes, struct remote *remote,
                   const struct assignment *assignment) {
    remote->assignment = ++remotes->assignments;
    remote_send(remote, &(struct message){.type = MESSAGE_ASSIGN,
                                          .request = remote->assignment,
                                          .assignment = assignment});
}

void remote_dismiss(struct remote *remote, int status, const struct error *reason) {
    struct exit_request request = {.status = status};
    if (reason) {
        error_set(&request.reason, "%s", reason->message);
        error_hint(&request.reason, "%s", reason->hint);
    }
    remote_send(remote, &(struct message){.type = MESSAGE_EXIT, .exit = &request});
    give_up(remote, "was dismissed");
}

void remotes_check(struct remotes *remotes, double timeout_seconds) {
    // Time in which the coordinator itself was stopped or busy counts against no one.
    double elapsed = fmin(clock_now() - remotes->checked, 0.5);
    if (elapsed < PING_SECONDS)
        return;
    remotes->checked = clock_now();
    for (size_t i = 0; i < remotes->all.count; i++) {
        struct remote *remote = remotes->all.items[i];
        remote_send(remote, &(struct message){.type = MESSAGE_PING});
        remote->silent_seconds += elapsed;
        if (remote->loss[0] || remote->silent_seconds <= timeout_seconds)
            continue;
        remote_dismiss(remote, RECONNECT, NULL);
        snprintf(remote->loss, sizeof remote->loss,
                 "was silent for %g seconds (cluster.timeout_seconds)", timeout_seconds);
    }
}

struct remote *remotes_take_lost(struct remotes *remotes) {
    for (size_t i = 0; i < remotes->all.count; i++) {
        struct remote *remote = remotes->all.items[i];
        if (remote->loss[0]) {
            remotes->all.items[i] = remotes->all.items[--remotes->all.count];
            return remote;
        }
    }
    return NULL;
}

static void forget_lost(struct remotes *remotes) {
    for (struct remote *remote; (remote = remotes_take_lost(remotes));)
        free(remote);
}

void remotes_unassign(struct remotes *remotes, double seconds) {
    for (size_t i = 0; i < remotes->all.count; i++) {
        struct remote *remote = remotes->all.items[i];
        remote_send(remote, &(struct message){.type = MESSAGE_UNASSIGN, .grace_seconds = &seconds});
        remote->assignment = 0;
        remote->assigned = false;
        if (remote->channel != &remotes->listener)
            give_up(remote, "will look for the job again");
    }
    forget_lost(remotes);
}

// Returns how many of them were nodes that are still connected.
static int32_t dismiss_all(struct remotes *remotes, int status, const struct error *reason) {
    struct process_id peer;
    struct message message;
    while (channel_receive(&remotes->listener, &peer, &message, &(struct error){0}) ==
           RECEIVED_MESSAGE) {
        remotes_receive(remotes, &remotes->listener, peer, &message);
        message_free(&message);
    }
    int32_t nodes = 0;
    for (size_t i = 0; i < remotes->all.count; i++) {
        nodes += remotes->all.items[i]->info.node != NONE;
        remote_dismiss(remotes->all.items[i], status, reason);
    }
    forget_lost(remotes);
    return nodes;
}

void remotes_close(struct remotes *remotes, int status, const struct error *reason) {
    double deadline = clock_now() + LATECOMER_SECONDS;
    int32_t told = 1 + dismiss_all(remotes, status, reason);
    while (remotes->listener.socket && !remotes->assignments && told < remotes->nodes &&
           clock_now() < deadline) {
        channel_wait(&remotes->listener, NULL, -1, PING_SECONDS);
        told += dismiss_all(remotes, status, reason);
    }
    ARRAY_FREE(&remotes->all);
    channel_close(&remotes->listener);
}
