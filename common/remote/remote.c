// A remote's event loop.
#include "common/remote/remote.h"

#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/control/build.h"
#include "common/remote/local_workers.h"

enum { GO_ON = RECONNECT - 1 }; // in place of an exit status
enum { LOOK_MILLISECONDS = 100, PROMPT_SECONDS = 1 };

struct remote_state {
    const struct remote_options *options;
    struct remote_info info;
    struct uplink uplink;
    struct local_workers workers;
    int signals;
    int32_t stop_signal; // the last that has come
    bool waiting;        // for the leader, and has said so
};

static void describe_host(const struct remote_options *options, struct remote_info *info) {
    snprintf(info->build, sizeof info->build, "%s", baton_build);
    snprintf(info->host, sizeof info->host, "%s", host_name().text);
    info->pid = getpid();
    info->node = options->node;
    info->nodes = options->nodes;
    info->device = options->devices.first;
    // A GPU that cannot be used matters only if the job turns out to need one.
    for (enum device_kind kind = DEVICE_CPU; kind <= DEVICE_CUDA; kind++)
        backend_probe(kind, options->devices, &info->devices[kind], &info->gpu_trouble);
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
static int take_signals(struct remote_state *remote, struct error *error) {
    bool stays = remote->options->node != NONE && remote->uplink.channel.link == LINK_UP;
    struct signalfd_siginfo caught;
    while (read(remote->signals, &caught, sizeof caught) == sizeof caught) {
        int32_t number = (int32_t)caught.ssi_signo;
        if (stays && number != SIGCHLD)
            channel_send(&remote->uplink.channel, NULL,
                         &(struct message){.type = MESSAGE_SIGNAL, .signal_number = &number});
        if (number == SIGCHLD || number == SIGUSR1)
            continue;
        stays &= !remote->stop_signal || remote->workers.assignment.ranks;
        remote->stop_signal = number;
    }
    if (stays || !remote->stop_signal)
        return GO_ON;
    error_set(error, "stopped by signal %d", remote->stop_signal);
    return 128 + remote->stop_signal;
}

static bool take_assignment(struct remote_state *remote, const struct message *message,
                            struct error *error) {
    const struct assignment *assignment = message->assignment;
    local_workers_close(&remote->workers, 0);
    if (!local_workers_take(&remote->workers, assignment, error))
        return false;
    if (remote->options->node == NONE)
        fprintf(stderr, "attached as %s\n", process_name(ROLE_GEND, assignment->first_rank).text);
    else
        fprintf(stderr, "node %d has joined, with %d rank%s from rank %d on\n",
                remote->options->node, assignment->ranks, assignment->ranks > 1 ? "s" : "",
                assignment->first_rank);
    channel_send(&remote->uplink.channel, NULL,
                 &(struct message){.type = MESSAGE_ASSIGNED, .request = message->request});
    return true;
}

static int take_exit_request(const struct exit_request *request, struct error *error) {
    *error = request->reason;
    TERMINATE(error->message);
    TERMINATE(error->hint);
    return request->status < 0 ? RECONNECT : request->status;
}

static int dispatch(struct remote_state *remote, const struct message *message,
                    struct error *error) {
    struct local_workers *workers = &remote->workers;
    switch (message->type) {
    case MESSAGE_ASSIGN:
        return take_assignment(remote, message, error) ? GO_ON : EXIT_FAILURE;
    case MESSAGE_START:
        return local_workers_start(workers, message->worker, error) ? GO_ON : EXIT_FAILURE;
    case MESSAGE_KILL:
        local_workers_kill(workers, message->worker);
        return GO_ON;
    case MESSAGE_PING:
        local_workers_report(workers, &remote->uplink.channel);
        return GO_ON;
    case MESSAGE_UNASSIGN:
        local_workers_close(workers, *message->grace_seconds);
        return GO_ON;
    case MESSAGE_EXIT:
        return take_exit_request(message->exit, error);
    default:
        if (workers->board)
            channel_send(&workers->channel, &message->worker, message);
        return GO_ON;
    }
}

static int serve(struct remote_state *remote, struct error *error) {
    struct uplink *uplink = &remote->uplink;
    channel_send(&uplink->channel, NULL,
                 &(struct message){.type = MESSAGE_REGISTER, .remote = &remote->info});
    int status = GO_ON;
    while (status == GO_ON) {
        bool signalled = channel_wait(&uplink->channel, &remote->workers.channel, remote->signals,
                                      LOOK_MILLISECONDS / 1000.0);
        if (signalled && (status = take_signals(remote, error)) != GO_ON)
            break;
        local_workers_forward(&remote->workers, &uplink->channel);
        struct message message;
        bool over = false;
        switch (uplink_receive(uplink, &message, &over, error)) {
        case RECEIVED_MESSAGE:
            status = dispatch(remote, &message, error);
            message_free(&message);
            break;
        case RECEIVED_ERROR:
            return EXIT_BAD_INPUT;
        case RECEIVED_NOTHING:
            status = over ? RECONNECT : GO_ON;
        }
    }
    return status;
}

static int call_once(struct remote_state *remote, struct error *error) {
    switch (uplink_call(&remote->uplink, error)) {
    case OUTCOME_NONE:
        if (!remote->waiting && clock_now() - remote->uplink.reached > PROMPT_SECONDS) {
            fprintf(stderr, "waiting: %s\n", error->message);
            remote->waiting = true;
        }
        return RECONNECT;
    case OUTCOME_FINISHED:
        return EXIT_SUCCESS;
    case OUTCOME_FAILED:
        return remote->uplink.answered ? EXIT_FAILURE : EXIT_BAD_INPUT;
    case OUTCOME_CALLED:
        break;
    }
    int status = serve(remote, error);
    local_workers_close(&remote->workers, 0);
    channel_close(&remote->uplink.channel);
    remote->waiting = false;
    return status;
}

int remote_run(const struct remote_options *options, struct error *error) {
    struct remote_state *remote = NEW(struct remote_state, 1);
    remote->options = options;
    remote->signals = watch_signals();
    describe_host(options, &remote->info);
    uplink_init(&remote->uplink, &options->leader);
    int status;
    while ((status = call_once(remote, error)) == RECONNECT) {
        poll(&(struct pollfd){remote->signals, POLLIN, 0}, 1, LOOK_MILLISECONDS);
        if ((status = take_signals(remote, error)) != GO_ON)
            break;
    }
    close(remote->signals);
    free(remote);
    return status;
}
