// The life of a worker: greet the coordinator, take the job, serve one event loop, stop.
#include "common/control/worker.h"

#include <getopt.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "common/base/number.h"
#include "common/control/build.h"

static const double BEAT_SECONDS = 0.1;

int32_t worker_group_size(const struct job *job, enum role role) {
    return role == ROLE_GEND ? job_tensor_parallel(job) : job->ranks;
}

static int32_t own_group_size(const struct worker *worker) {
    return worker_group_size(&worker->job, worker->id.role);
}

void worker_send(struct worker *worker, struct message message) {
    channel_send(&worker->channel, NULL, &message);
}

bool worker_refuse(const struct message *message, const char *reason, struct error *error) {
    return error_set(error, "refused the message \"%s\": %s", message_name(message->type), reason);
}

void worker_progress(struct worker *worker) {
    worker->slot->beats++;
    worker->slot->progress++;
    worker->slot->waiting_for[0] = '\0';
}

static void show_wait(struct worker *worker, const char *peer) {
    worker->slot->beats++;
    snprintf(worker->slot->waiting_for, sizeof worker->slot->waiting_for, "%s", peer);
}

static void wait_for_backend(void *context) {
    struct worker *worker = context;
    bool alone = own_group_size(worker) == 1;
    show_wait(worker, alone ? "the device" : "the device or the other ranks");
}

static void wait_for_owner(void *context) {
    struct worker *worker = context;
    show_wait(worker, process_name(ROLE_SHARDD, worker->id.rank).text);
}

static void show_activity(struct worker *worker, const char *activity) {
    snprintf(worker->slot->activity, sizeof worker->slot->activity, "%s", activity);
    worker_progress(worker);
}

// Signal state: the parent, and what an orphan clears away, since a killed coordinator cannot.
static pid_t bound_parent;
static struct rendezvous orphan_rendezvous;

static void exit_if_orphaned(int signal_number) {
    (void)signal_number;
    if (getppid() == bound_parent)
        return;
    rendezvous_remove(&orphan_rendezvous); // NOLINT(bugprone-signal-handler): it is safe there
    _exit(EXIT_FAILURE);
}

// A terminal and Slurm signal the whole group, and it is for the coordinator to act on that. The
// parent's death comes as SIGCONT, the one signal that can be caught by a process that is stopped.
static void bind_to_parent(const struct rendezvous *rendezvous, pid_t parent) {
    const int ignored[] = {SIGINT, SIGTERM, SIGUSR1, SIGHUP, SIGPIPE, SIGXFSZ};
    for (size_t i = 0; i < COUNT_OF(ignored); i++)
        signal(ignored[i], SIG_IGN);
    bound_parent = parent;
    orphan_rendezvous = *rendezvous;
    sigaction(SIGCONT, &(struct sigaction){.sa_handler = exit_if_orphaned, .sa_flags = SA_RESTART},
              NULL);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    prctl(PR_SET_PDEATHSIG, SIGCONT);
    exit_if_orphaned(0);
}

static bool connect_to_job(struct worker *worker, struct error *error) {
    worker->board = board_open(worker->rendezvous.board, ACCESS_WRITE, error);
    if (!worker->board)
        return false;
    int32_t number = worker_number(worker->id.role, worker->id.rank);
    if (number < 0 || number >= worker->board->worker_count)
        return error_set(error, "the job has no rank %d", worker->id.rank);
    worker->slot = &worker->board->workers[number].slot;
    worker->slot->leased = 0;
    worker->slot->failure.message[0] = '\0';
    show_activity(worker, "");

    if (worker->id.role == ROLE_SHARDD) {
        worker->listener =
            regions_listen(rendezvous_shardd(&worker->rendezvous, worker->id.rank), error);
        if (worker->listener < 0)
            return false;
    }
    if (!channel_connect(&worker->channel, worker->rendezvous.control, worker->id, error))
        return false;
    worker_send(worker, (struct message){.type = MESSAGE_HELLO,
                                         .build = {baton_build, (int64_t)strlen(baton_build)}});
    return true;
}

// A rank's three processes never compute at once, so each can have all of the rank's cores.
static int share_of_cores(const struct job *job) {
    cpu_set_t cores;
    int count = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
    return (int)larger(count / job->node_ranks, 1);
}

static bool open_device(struct worker *worker, const struct device_binding *binding,
                        struct error *error) {
    const struct job *job = &worker->job;
    struct backend_options options = {.kind = job->device,
                                      .dtype = job->dtype,
                                      .device = binding->device,
                                      .shared_device = binding->shared_device,
                                      .networked = binding->networked,
                                      .portable = job->portable,
                                      .threads = share_of_cores(job),
                                      .on_wait = wait_for_backend,
                                      .context = worker};
    worker->backend = backend_open(&options, error);
    if (!worker->backend)
        return false;
    if (worker->id.role == ROLE_SHARDD)
        return regions_create(&worker->regions, worker->backend, &job->plan, error);
    return regions_import(&worker->regions, worker->backend, &job->plan,
                          rendezvous_shardd(&worker->rendezvous, worker->id.rank), wait_for_owner,
                          worker, error);
}

struct loop {
    const struct daemon *daemon;
    struct worker worker;
    void *state; // the daemon's; NULL until it is configured
    bool stopped;
    char *votes; // on the device, for a `gend` in a group: a byte for each rank, and one more
};

static bool configure(struct loop *loop, const struct message *message, struct error *error) {
    struct worker *worker = &loop->worker;
    const struct job *job = message->configure.job;
    worker->job = *job;
    if (!open_device(worker, message->configure.binding, error))
        return false;
    loop->state = loop->daemon->start(worker, error);
    if (!loop->state)
        return false;
    int32_t size = own_group_size(worker);
    if (worker->id.role == ROLE_GEND && size > 1) {
        loop->votes = worker->backend->allocate(worker->backend, size + 1, PLACE_DEVICE, error);
        if (!loop->votes)
            return false;
    }
    struct group_id group = {0};
    if (size > 1 && worker->id.rank % size == 0 &&
        !worker->backend->group_make_id(worker->backend, &group, error))
        return false;
    worker_send(worker, (struct message){.type = MESSAGE_READY, .group = &group});
    return true;
}

static bool join(struct worker *worker, const struct group_id *group, struct error *error) {
    struct backend *backend = worker->backend;
    int32_t size = own_group_size(worker);
    if (!backend->group_join(backend, group, worker->id.rank % size, size, error))
        return false;
    worker_send(worker, (struct message){.type = MESSAGE_JOINED});
    return true;
}

static bool take_lease(struct worker *worker, const struct message *grant, struct error *error) {
    const struct cycle *cycle = grant->cycle;
    if (worker->leased ||
        worker->id.role != (cycle->purpose == PURPOSE_TRAIN ? ROLE_TRAIND : ROLE_GEND))
        return worker_refuse(grant, "this process cannot take that lease", error);
    worker->leased = true;
    worker->cycle_id = grant->request;
    worker->cycle = *cycle;
    worker->slot->leased = cycle->models;
    return regions_take_lease(&worker->regions, cycle->purpose, error);
}

static bool return_lease(struct worker *worker, struct error *error) {
    if (!regions_return_lease(&worker->regions, error))
        return false;
    worker->leased = false;
    worker->slot->leased = 0;
    worker_send(worker, (struct message){.type = MESSAGE_RETURNED, .request = worker->cycle_id});
    return true;
}

static bool dispatch(struct loop *loop, const struct message *message, struct error *error) {
    struct worker *worker = &loop->worker;
    if (message->type == MESSAGE_STOP)
        return loop->stopped = true;
    if ((message->type == MESSAGE_CONFIGURE) == (loop->state != NULL))
        return worker_refuse(message, "it is out of order", error);

    switch (message->type) {
    case MESSAGE_CONFIGURE:
        return configure(loop, message, error);
    case MESSAGE_JOIN:
        return join(worker, message->group, error);
    case MESSAGE_GRANT:
        return take_lease(worker, message, error) &&
               loop->daemon->handle(loop->state, message, error);
    default:
        if (worker->id.role != ROLE_SHARDD && !worker->leased)
            return worker_refuse(message, "this process holds no lease", error);
        return loop->daemon->handle(loop->state, message, error) &&
               (message->type != MESSAGE_RECALL || return_lease(worker, error));
    }
}

// Leaves `has_message` true only if it is so for the whole group. All its ranks come here together:
// either all have work, or each comes with the same message.
static bool vote(const struct loop *loop, bool *has_message, struct error *error) {
    struct backend *backend = loop->worker.backend;
    int32_t size = own_group_size(&loop->worker);
    char votes[MAX_RANKS] = {(char)*has_message};
    backend->copy(backend, LANE_COMPUTE, loop->votes + size, votes, 1);
    backend->all_gather(backend, LANE_COMPUTE, loop->votes, loop->votes + size, 1);
    // A copy to this memory would block, and a process that waits for its peers must still beat.
    if (!backend->finish(backend, error) ||
        !backend->download(backend, votes, loop->votes, size, error))
        return false;
    *has_message = !memchr(votes, false, size);
    return true;
}

static bool serve(struct loop *loop, struct error *error) {
    struct worker *worker = &loop->worker;
    struct message message;
    enum receipt receipt = RECEIVED_NOTHING;
    bool ok = true;
    while (ok && !loop->stopped) {
        if (receipt == RECEIVED_NOTHING)
            receipt = channel_receive(&worker->channel, NULL, &message, error);
        bool has_message = receipt == RECEIVED_MESSAGE;
        bool has_work =
            loop->state && loop->daemon->has_work && loop->daemon->has_work(loop->state);
        bool in_step = loop->votes && worker->leased && (has_message || has_work);
        if (receipt == RECEIVED_ERROR || (in_step && !vote(loop, &has_message, error)))
            return false;
        if (has_message) {
            show_activity(worker, message_name(message.type));
            ok = dispatch(loop, &message, error);
            message_free(&message);
            receipt = RECEIVED_NOTHING;
        } else if (has_work) {
            ok = loop->daemon->work(loop->state, error);
            worker_progress(worker);
        } else {
            worker->slot->activity[0] = worker->slot->waiting_for[0] = '\0';
            worker->slot->beats++;
            int listener = loop->state ? worker->listener : -1;
            if (channel_wait(&worker->channel, NULL, listener, BEAT_SECONDS))
                regions_serve(&worker->regions, listener);
        }
    }
    return ok;
}

static void tear_down(struct loop *loop) {
    struct worker *worker = &loop->worker;
    if (loop->state)
        loop->daemon->stop(loop->state);
    if (loop->votes)
        worker->backend->deallocate(worker->backend, loop->votes, PLACE_DEVICE);
    regions_close(&worker->regions);
    if (worker->backend)
        worker->backend->close(worker->backend);
    if (worker->listener >= 0)
        close(worker->listener);
    channel_close(&worker->channel);
    board_close(worker->board);
}

static void print_usage(const struct daemon *daemon, FILE *stream) {
    fprintf(stream,
            "usage: %s --job FOLDER --rank N --incarnation N --parent PID\n\n%s\n"
            "`coordinator` starts it; there is no need to run it by hand.\n",
            role_name(daemon->role), daemon->summary);
}

int worker_main(const struct daemon *daemon, int argc, char **argv) {
    static const struct option options[] = {{"job", required_argument, NULL, 'j'},
                                            {"rank", required_argument, NULL, 'r'},
                                            {"incarnation", required_argument, NULL, 'i'},
                                            {"parent", required_argument, NULL, 'p'},
                                            {"help", no_argument, NULL, 'h'},
                                            {"version", no_argument, NULL, 'v'},
                                            {0}};
    struct loop loop = {.daemon = daemon, .worker = {.id.role = daemon->role, .listener = -1}};
    struct worker *worker = &loop.worker;
    const char *folder = NULL;
    pid_t parent = 0;
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        switch (option) {
        case 'j':
            folder = optarg;
            break;
        case 'r':
            worker->id.rank = atoi(optarg);
            break;
        case 'i':
            worker->id.incarnation = atoi(optarg);
            break;
        case 'p':
            parent = atoi(optarg);
            break;
        case 'h':
            print_usage(daemon, stdout);
            return EXIT_SUCCESS;
        case 'v':
            printf("%s (Baton) %s\n", role_name(daemon->role), BATON_VERSION);
            return EXIT_SUCCESS;
        default:
            print_usage(daemon, stderr);
            return EXIT_BAD_INPUT;
        }
    }
    struct error error;
    if (!folder || !parent || !rendezvous_find(&worker->rendezvous, folder, &error)) {
        print_usage(daemon, stderr);
        return EXIT_BAD_INPUT;
    }

    bind_to_parent(&worker->rendezvous, parent);
    if (connect_to_job(worker, &error) && serve(&loop, &error)) {
        tear_down(&loop);
        return EXIT_SUCCESS;
    }
    // No tearing down: the device may be broken, or a collective half done.
    error_print(&error);
    if (worker->slot)
        worker->slot->failure = error;
    _exit(EXIT_FAILURE);
}
