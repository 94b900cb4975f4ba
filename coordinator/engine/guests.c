// Nodes and replicas, as they come and go.
#include "coordinator/engine/guests.h"

#include <stdio.h>

#include "common/terminal/terminal.h"
#include "coordinator/engine/admission.h"

static int32_t replica_rank(const struct engine *engine, int32_t index) {
    return engine->options.job->ranks + index;
}

static struct child *shardd_of(const struct engine *engine, int32_t rank) {
    return &engine->supervisor.children[worker_number(ROLE_SHARDD, rank)];
}

static void post(struct engine *engine, struct outpost *outpost, int32_t first_rank, int32_t ranks,
                 const char *log_folder) {
    struct posting posting = {first_rank, ranks, ""};
    snprintf(posting.log_folder, sizeof posting.log_folder, "%s", log_folder);
    outpost_post(engine->options.outposts, outpost, &posting);
    supervisor_assign(&engine->supervisor, first_rank, ranks, outpost);
}

// One whose place is taken waits: it may be that node come back, before its loss has been noticed.
static bool welcome_node(struct engine *engine, struct outpost *outpost, struct error *error) {
    const struct job *job = engine->options.job;
    const struct introduction *node = &outpost->introduction;
    if (!admit_node(job, engine->options.allow_mixed, node, error))
        return false;
    if (!engine->assembled && !shardd_of(engine, node->node * job->node_ranks)->outpost)
        post(engine, outpost, node->node * job->node_ranks, job->node_ranks, engine->log_folder);
    return true;
}

static bool welcome_attachment(struct engine *engine, struct outpost *outpost,
                               struct error *error) {
    const struct engine_options *options = &engine->options;
    if (!engine->started)
        return true; // it may be on one of the job's devices, and the job's memory comes first
    if (options->job->generator == NONE && options->outposts->wanted &&
        outpost->channel == &options->outposts->door)
        return true; // it waits for another job of the pipeline
    int32_t index = 0;
    while (index < MAX_REPLICAS && engine->replicas[index])
        index++;
    if (index == MAX_REPLICAS)
        return error_set(error, "the job has %d attachments already, and that is the limit", index);
    struct replica *replica = NEW(struct replica, 1);
    if (!admit_attachment(options->job, options->request, options->allow_mixed,
                          &outpost->introduction, &replica->job, error)) {
        free(replica);
        return false;
    }
    post(engine, outpost, replica_rank(engine, index), 1, "");
    replica->outpost = outpost;
    replica->name = outpost->posting;
    machine_init(&replica->machine, 1, replica->job.versions);
    crew_init(&replica->crew, &replica->job, replica_rank(engine, index), false,
              &engine->supervisor);
    replica->crew.seat.device = outpost->introduction.device;
    engine->replicas[index] = replica;
    terminal_line("%s is attaching from %s", process_name(ROLE_GEND, replica->crew.first_rank).text,
                  outpost->introduction.host);
    return true;
}

static void welcome(struct engine *engine, struct outpost *outpost) {
    const struct introduction *guest = &outpost->introduction;
    struct error reason;
    if ((guest->node == NONE ? welcome_attachment : welcome_node)(engine, outpost, &reason))
        return;
    journal_event(engine->options.journal, "refusal",
                  json_pack("{ss? ss?}", "host", guest->host, "cause", reason.message));
    error_context(&reason, "the job refused %s on %s", guest->node == NONE ? "a gend" : "a node",
                  guest->host);
    journal_warning(engine->options.journal, "%s", reason.message);
    outpost_dismiss(outpost, EXIT_BAD_INPUT, &reason);
}

static void free_replica(struct engine *engine, int32_t index) {
    if (engine->replicas[index])
        crew_free(&engine->replicas[index]->crew);
    free(engine->replicas[index]);
    engine->replicas[index] = NULL;
}

// A replica's place is free once its outpost is gone and its workers are reaped.
static void drop_lost(struct engine *engine) {
    for (struct outpost *lost; (lost = outposts_take_lost(engine->options.outposts)); free(lost)) {
        supervisor_lose(&engine->supervisor, lost);
        for (int32_t i = 0; i < MAX_REPLICAS; i++)
            if (engine->replicas[i] && engine->replicas[i]->outpost == lost)
                engine->replicas[i]->outpost = NULL;
    }
    for (int32_t i = 0; i < MAX_REPLICAS; i++)
        if (engine->replicas[i] && !engine->replicas[i]->outpost &&
            supervisor_vacate(&engine->supervisor, replica_rank(engine, i)))
            free_replica(engine, i);
}

void guests_attend(struct engine *engine) {
    struct outposts *outposts = engine->options.outposts;
    outposts_check(outposts, engine->options.timeout_seconds);
    drop_lost(engine);
    for (size_t i = 0; i < outposts->all.count; i++)
        if (!outposts->all.items[i]->posting)
            welcome(engine, outposts->all.items[i]);
}

int32_t guests_missing_node(const struct engine *engine) {
    const struct job *job = engine->options.job;
    for (int32_t node = 1; node < job->ranks / job->node_ranks; node++) {
        const struct outpost *outpost = shardd_of(engine, node * job->node_ranks)->outpost;
        if (!outpost || !outpost->posted)
            return node;
    }
    return NONE;
}

static const char *host_of(const struct engine *engine, int32_t rank) {
    return engine->board->workers[worker_number(ROLE_SHARDD, rank)].process.host;
}

// Two nodes on one host may see the same GPUs.
struct seat guests_seat(const struct engine *engine) {
    const struct job *job = engine->options.job;
    struct seat seat = {.shared_device = job->node_ranks > job->devices};
    for (int32_t rank = job->node_ranks; rank < job->ranks; rank += job->node_ranks) {
        seat.networked = engine->options.outposts->networked;
        for (int32_t other = 0; other < rank; other += job->node_ranks)
            seat.shared_device |= strcmp(host_of(engine, rank), host_of(engine, other)) == 0;
    }
    return seat;
}

bool guests_receive(struct engine *engine, const struct outpost *outpost,
                    const struct message *message) {
    const void *body = message->parts[0].items;
    switch (message->type) {
    case MESSAGE_VITALS:
        for (int64_t i = 0; i < message->parts[0].count; i++)
            supervisor_take_vitals(&engine->supervisor, outpost, (const struct vitals *)body + i);
        return false;
    case MESSAGE_ENDED:
        supervisor_take_ending(&engine->supervisor, outpost, message->worker, body);
        return false;
    default:
        return true;
    }
}

static void deliver(const struct engine *engine, const struct message *piece) {
    for (int32_t i = 0; i < MAX_REPLICAS; i++)
        if (engine->replicas[i] && engine->replicas[i]->name == piece->request)
            crew_send(&engine->replicas[i]->crew, ROLE_SHARDD, 0, piece);
}

bool guests_route(struct engine *engine, struct process_id sender, const struct message *message) {
    if (sender.rank < replica_rank(engine, 0)) {
        deliver(engine, message);
        return false;
    }
    struct replica *replica = engine->replicas[sender.rank - replica_rank(engine, 0)];
    struct event event;
    if (message->type == MESSAGE_STORED) {
        replica->unstored--;
    } else if (crew_receive(&replica->crew, sender, message, &event)) {
        if (event.kind == EVENT_JOINED)
            journal_event(engine->options.journal, "join",
                          supervisor_describe(&engine->supervisor, sender));
        replica_step(replica, event);
    }
    return message->type == MESSAGE_PROGRESS && replica_serves(replica);
}

// One that was killed for its silence may do better next time; any other would only fail again.
void guests_mourn(struct engine *engine, const struct child *child, const struct error *cause) {
    struct replica *replica = engine->replicas[child->id.rank - replica_rank(engine, 0)];
    if (replica->outpost)
        outpost_dismiss(replica->outpost, child->verdict[0] ? CALL_AGAIN : EXIT_FAILURE, cause);
    if (!replica->machine.lost)
        journal_warning(engine->options.journal, "%s; the job goes on without %s", cause->message,
                        process_name(ROLE_GEND, child->id.rank).text);
    replica_step(replica, (struct event){.kind = EVENT_REAPED, .role = ROLE_SHARDD});
}

void guests_follow(struct engine *engine) {
    for (int32_t i = 0; i < MAX_REPLICAS; i++) {
        struct replica *replica = engine->replicas[i];
        if (!replica || !replica->outpost || replica->outpost->loss[0])
            continue;
        crew_advance(&replica->crew, &(struct error){0}); // only a spawn on this host can fail
        replica_follow(replica, &engine->crew, &engine->machine);
    }
}

void guests_free(struct engine *engine) {
    for (int32_t i = 0; i < MAX_REPLICAS; i++)
        free_replica(engine, i);
}
