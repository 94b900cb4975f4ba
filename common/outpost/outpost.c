// An outpost's event loop.
#include "common/outpost/outpost.h"

#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/outpost/build.h"
#include "common/outpost/quarters.h"

enum { GO_ON = CALL_AGAIN - 1 }; // in place of an exit status
enum { LOOK_MILLISECONDS = 100, PROMPT_SECONDS = 1 };

struct post {
    const struct outpost_options *options;
    struct introduction introduction;
    struct uplink uplink;
    struct quarters quarters;
    int signals;
    int32_t stop_signal; // the last that has come
    bool waiting;        // for the leader, and has said so
};

static void introduce(const struct outpost_options *options, struct introduction *introduction) {
    snprintf(introduction->build, sizeof introduction->build, "%s", baton_build);
    snprintf(introduction->host, sizeof introduction->host, "%s", host_name().text);
    introduction->pid = getpid();
    introduction->node = options->node;
    introduction->nodes = options->nodes;
    introduction->device = options->device;
    // A GPU that cannot be used matters only if the job turns out to need one.
    for (enum device_kind kind = DEVICE_CPU; kind <= DEVICE_CUDA; kind++)
        backend_probe(kind, options->device, &introduction->devices[kind],
                      &introduction->gpu_trouble);
}

static int watch_signals(void) {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGUSR1);
    sigaddset(&signals, SIGCHLD);
    struct sigaction hangup;
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler != SIG_IGN) // as under nohup
        sigaddset(&signals, SIGHUP);
    signal(SIGCHLD, SIG_DFL);
    signal(SIGPIPE, SIG_IGN);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    return signalfd(-1, &signals, SFD_NONBLOCK | SFD_CLOEXEC);
}

// A node's ranks are needed for the checkpoint that a signal asks for, so it stays until it is
// dismissed or cut off; or, while it runs no ranks, until a second signal.
static int take_signals(struct post *post, struct error *error) {
    bool stays = post->options->node != NONE && post->uplink.channel.link == LINK_UP;
    struct signalfd_siginfo caught;
    while (read(post->signals, &caught, sizeof caught) == sizeof caught) {
        int32_t number = (int32_t)caught.ssi_signo;
        if (stays && number != SIGCHLD)
            channel_send(&post->uplink.channel, NULL,
                         &(struct message){.type = MESSAGE_SIGNAL, .parts = {ONE(&number)}});
        if (number == SIGCHLD || number == SIGUSR1)
            continue;
        stays &= !post->stop_signal || post->quarters.posting.ranks;
        post->stop_signal = number;
    }
    if (stays || !post->stop_signal)
        return GO_ON;
    error_set(error, "stopped by signal %d", post->stop_signal);
    return 128 + post->stop_signal;
}

static bool take_posting(struct post *post, const struct message *message, struct error *error) {
    const struct posting *posting = message->parts[0].items;
    quarters_close(&post->quarters, 0);
    if (!quarters_take(&post->quarters, posting, error))
        return false;
    if (post->options->node == NONE)
        fprintf(stderr, "attached as %s\n", process_name(ROLE_GEND, posting->first_rank).text);
    else
        fprintf(stderr, "node %d has joined, with %d rank%s from rank %d on\n", post->options->node,
                posting->ranks, posting->ranks > 1 ? "s" : "", posting->first_rank);
    channel_send(&post->uplink.channel, NULL,
                 &(struct message){.type = MESSAGE_POSTED, .request = message->request});
    return true;
}

static int take_farewell(const struct farewell *farewell, struct error *error) {
    *error = farewell->reason;
    TERMINATE(error->message);
    TERMINATE(error->hint);
    return farewell->status < 0 ? CALL_AGAIN : farewell->status;
}

static int obey(struct post *post, const struct message *message, struct error *error) {
    struct quarters *quarters = &post->quarters;
    switch (message->type) {
    case MESSAGE_POST:
        return take_posting(post, message, error) ? GO_ON : EXIT_FAILURE;
    case MESSAGE_START:
        return quarters_start(quarters, message->worker, error) ? GO_ON : EXIT_FAILURE;
    case MESSAGE_KILL:
        quarters_kill(quarters, message->worker);
        return GO_ON;
    case MESSAGE_PING:
        quarters_report(quarters, &post->uplink.channel);
        return GO_ON;
    case MESSAGE_RELIEVE:
        quarters_close(quarters, *(const double *)message->parts[0].items);
        return GO_ON;
    case MESSAGE_DISMISS:
        return take_farewell(message->parts[0].items, error);
    default:
        if (quarters->board)
            channel_send(&quarters->channel, &message->worker, message);
        return GO_ON;
    }
}

static int serve(struct post *post, struct error *error) {
    struct uplink *uplink = &post->uplink;
    channel_send(&uplink->channel, NULL,
                 &(struct message){.type = MESSAGE_INTRODUCE, .parts = {ONE(&post->introduction)}});
    int status = GO_ON;
    while (status == GO_ON) {
        bool signalled = channel_wait(&uplink->channel, &post->quarters.channel, post->signals,
                                      LOOK_MILLISECONDS / 1000.0);
        if (signalled && (status = take_signals(post, error)) != GO_ON)
            break;
        quarters_forward(&post->quarters, &uplink->channel);
        struct message message;
        bool over = false;
        switch (uplink_receive(uplink, &message, &over, error)) {
        case RECEIVED_MESSAGE:
            status = obey(post, &message, error);
            message_free(&message);
            break;
        case RECEIVED_ERROR:
            return EXIT_BAD_INPUT;
        case RECEIVED_NOTHING:
            status = over ? CALL_AGAIN : GO_ON;
        }
    }
    return status;
}

static int call_once(struct post *post, struct error *error) {
    switch (uplink_call(&post->uplink, error)) {
    case OUTCOME_NONE:
        if (!post->waiting && clock_now() - post->uplink.reached > PROMPT_SECONDS) {
            fprintf(stderr, "waiting: %s\n", error->message);
            post->waiting = true;
        }
        return CALL_AGAIN;
    case OUTCOME_FINISHED:
        return EXIT_SUCCESS;
    case OUTCOME_FAILED:
        return post->uplink.answered ? EXIT_FAILURE : EXIT_BAD_INPUT;
    case OUTCOME_CALLED:
        break;
    }
    int status = serve(post, error);
    quarters_close(&post->quarters, 0);
    channel_close(&post->uplink.channel);
    post->waiting = false;
    return status;
}

int outpost_run(const struct outpost_options *options, struct error *error) {
    struct post *post = NEW(struct post, 1);
    post->options = options;
    post->signals = watch_signals();
    introduce(options, &post->introduction);
    uplink_init(&post->uplink, &options->leader);
    int status;
    while ((status = call_once(post, error)) == CALL_AGAIN) {
        poll(&(struct pollfd){post->signals, POLLIN, 0}, 1, LOOK_MILLISECONDS);
        if ((status = take_signals(post, error)) != GO_ON)
            break;
    }
    close(post->signals);
    free(post);
    return status;
}
