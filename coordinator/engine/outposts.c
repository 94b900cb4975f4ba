// The table of outposts.
#include "coordinator/engine/outposts.h"

#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "common/base/clock.h"

static const double PING_SECONDS = 0.1, LATECOMER_SECONDS = 10;

static struct outpost *find(const struct outposts *outposts, const struct channel *channel,
                            struct process_id peer) {
    for (size_t i = 0; i < outposts->all.count; i++) {
        struct outpost *outpost = outposts->all.items[i];
        if (outpost->channel == channel && memcmp(&outpost->id, &peer, sizeof peer) == 0)
            return outpost;
    }
    return NULL;
}

static void add(struct outposts *outposts, struct outpost outpost,
                const struct introduction *introduction) {
    struct introduction *own = &outpost.introduction;
    *own = *introduction;
    TERMINATE(own->build);
    TERMINATE(own->host);
    TERMINATE(own->devices[DEVICE_CPU].name);
    TERMINATE(own->devices[DEVICE_CUDA].name);
    TERMINATE(own->gpu_trouble.message);
    ARRAY_PUSH(&outposts->all, memory_copy(&outpost, sizeof outpost));
}

struct outpost *outposts_receive(struct outposts *outposts, struct channel *channel,
                                 struct process_id peer, const struct message *message) {
    struct outpost stranger = {.channel = channel, .id = peer};
    struct outpost *outpost = find(outposts, channel, peer);
    if (!message) {
        // One that speaks another protocol cannot read this either, and tells its user so.
        struct error reason;
        error_set(&reason, "the job cannot read this program's messages");
        error_hint(&reason, "all the programs of a job must come from one build of Baton");
        outpost_dismiss(outpost ? outpost : &stranger, EXIT_BAD_INPUT, &reason);
        return NULL;
    }
    if (!outpost && message->type == MESSAGE_INTRODUCE)
        add(outposts, stranger, message->parts[0].items);
    if (!outpost || outpost->loss[0])
        return NULL;
    outpost->silent_seconds = 0;
    if (message->type == MESSAGE_POSTED) {
        outpost->posted = outpost->posting && message->request == outpost->posting;
    } else if (message->type == MESSAGE_SIGNAL) {
        int32_t number = *(const int32_t *)message->parts[0].items;
        raise(number == SIGUSR1 || number == SIGINT ? number : SIGTERM);
    } else if (outpost->posted) {
        return outpost;
    }
    return NULL;
}

static void give_up(struct outpost *outpost, const char *loss) {
    if (!outpost->loss[0])
        snprintf(outpost->loss, sizeof outpost->loss, "%s", loss);
}

void outpost_send(struct outpost *outpost, const struct message *message) {
    if (!outpost->loss[0] && !channel_send(outpost->channel, &outpost->id, message))
        give_up(outpost, "has disconnected");
}

void outpost_post(struct outposts *outposts, struct outpost *outpost,
                  const struct posting *posting) {
    outpost->posting = ++outposts->postings;
    outpost_send(outpost, &(struct message){.type = MESSAGE_POST,
                                            .request = outpost->posting,
                                            .parts = {ONE(posting)}});
}

void outpost_dismiss(struct outpost *outpost, int status, const struct error *reason) {
    struct farewell farewell = {.status = status};
    if (reason) {
        error_set(&farewell.reason, "%s", reason->message);
        error_hint(&farewell.reason, "%s", reason->hint);
    }
    outpost_send(outpost, &(struct message){.type = MESSAGE_DISMISS, .parts = {ONE(&farewell)}});
    give_up(outpost, "was dismissed");
}

void outposts_check(struct outposts *outposts, double timeout_seconds) {
    // Time in which the coordinator itself was stopped or busy counts against no one.
    double elapsed = fmin(clock_now() - outposts->checked, 0.5);
    if (elapsed < PING_SECONDS)
        return;
    outposts->checked = clock_now();
    for (size_t i = 0; i < outposts->all.count; i++) {
        struct outpost *outpost = outposts->all.items[i];
        outpost_send(outpost, &(struct message){.type = MESSAGE_PING});
        outpost->silent_seconds += elapsed;
        if (outpost->loss[0] || outpost->silent_seconds <= timeout_seconds)
            continue;
        outpost_dismiss(outpost, CALL_AGAIN, NULL);
        snprintf(outpost->loss, sizeof outpost->loss,
                 "was silent for %g seconds (cluster.timeout_seconds)", timeout_seconds);
    }
}

struct outpost *outposts_take_lost(struct outposts *outposts) {
    for (size_t i = 0; i < outposts->all.count; i++) {
        struct outpost *outpost = outposts->all.items[i];
        if (outpost->loss[0]) {
            outposts->all.items[i] = outposts->all.items[--outposts->all.count];
            return outpost;
        }
    }
    return NULL;
}

static void forget_lost(struct outposts *outposts) {
    for (struct outpost *outpost; (outpost = outposts_take_lost(outposts));)
        free(outpost);
}

void outposts_relieve(struct outposts *outposts, double seconds) {
    for (size_t i = 0; i < outposts->all.count; i++) {
        struct outpost *outpost = outposts->all.items[i];
        outpost_send(outpost, &(struct message){.type = MESSAGE_RELIEVE, .parts = {ONE(&seconds)}});
        outpost->posting = 0;
        outpost->posted = false;
        if (outpost->channel != &outposts->door)
            give_up(outpost, "will look for the job again");
    }
    forget_lost(outposts);
}

// Returns how many of them were nodes that are still connected.
static int32_t dismiss_all(struct outposts *outposts, int status, const struct error *reason) {
    struct process_id peer;
    struct message message;
    while (channel_receive(&outposts->door, &peer, &message, &(struct error){0}) ==
           RECEIVED_MESSAGE) {
        outposts_receive(outposts, &outposts->door, peer, &message);
        message_free(&message);
    }
    int32_t nodes = 0;
    for (size_t i = 0; i < outposts->all.count; i++) {
        nodes += outposts->all.items[i]->introduction.node != NONE;
        outpost_dismiss(outposts->all.items[i], status, reason);
    }
    forget_lost(outposts);
    return nodes;
}

void outposts_close(struct outposts *outposts, int status, const struct error *reason) {
    double deadline = clock_now() + LATECOMER_SECONDS;
    int32_t told = 1 + dismiss_all(outposts, status, reason);
    while (outposts->door.socket && !outposts->postings && told < outposts->nodes &&
           clock_now() < deadline) {
        channel_wait(&outposts->door, NULL, -1, PING_SECONDS);
        told += dismiss_all(outposts, status, reason);
    }
    ARRAY_FREE(&outposts->all);
    channel_close(&outposts->door);
}
