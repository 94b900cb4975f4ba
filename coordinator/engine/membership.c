// Gives remotes their ranks, and keeps the table of replicas.
#include "coordinator/engine/membership.h"

#include <stdio.h>

#include "common/terminal/terminal.h"
#include "coordinator/engine/admission.h"

static int32_t replica_rank(const struct engine *engine, int32_t index) {
    return engine->options.job->ranks + index;
}

static struct worker_process *shardd_of(const struct engine *engine, int32_t rank) {
    return supervisor_process(&engine->supervisor, ROLE_SHARDD, rank);
}

static void assign(struct engine *engine, struct remote *remote, int32_t first_rank, int32_t ranks,
                   const char *log_folder) {
    struct assignment assignment = {first_rank, ranks, ""};
    snprintf(assignment.log_folder, sizeof assignment.log_folder, "%s", log_folder);
    remote_assign(engine->options.remotes, remote, &assignment);
    supervisor_assign(&engine->supervisor, first_rank, ranks, remote);
}

// One whose place is taken waits: it may be that node come back, before its loss has been noticed.
static bool accept_node(struct engine *engine, struct remote *remote, struct error *error) {
    const struct job *job = engine->options.job;
    const struct remote_info *node = &remote->info;
    if (!admit_node(job, engine->options.config->cluster.allow_mixed, node, error))
        return false;
    if (!engine->assembled && !shardd_of(engine, node->node * job->node_ranks)->remote)
        assign(engine, remote, node->node * job->node_ranks, job->node_ranks, engine->log_folder);
    return true;
}

static bool accept_attachment(struct engine *engine, struct remote *remote, struct error *error) {
    const struct engine_options *options = &engine->options;
    if (!engine->started)
        return true; // it may be on one of the job's devices, and the job's memory comes first
    if (options->job->generator == NONE && options->remotes->wanted &&
        remote->channel == &options->remotes->listener)
        return true; // it waits for another job of the pipeline
    int32_t index = 0;
    while (index < MAX_REPLICAS && engine->replicas[index])
        index++;
    if (index == MAX_REPLICAS)
        return error_set(error, "the job has %d attachments already, and that is the limit", index);
    struct replica *replica = NEW(struct replica, 1);
    if (!admit_attachment(options->job, options->request, options->config->cluster.allow_mixed,
                          &remote->info, &replica->job, error)) {
        free(replica);
        return false;
    }
    assign(engine, remote, replica_rank(engine, index), 1, "");
    replica->remote = remote;
    replica->name = remote->assignment;
    if (remote->channel == &engine->channel) // it has come by the rendezvous, and so can read there
        replica->ring = rendezvous_pieces(&engine->rendezvous, index);
    machine_init(&replica->machine, 1, 1, replica->job.versions);
    worker_group_init(&replica->workers, &replica->job, replica_rank(engine, index), false,
                      &engine->supervisor);
    replica->workers.binding.device = remote->info.device;
    engine->replicas[index] = replica;
    terminal_line("%s is attaching from %s",
                  process_name(ROLE_GEND, replica->workers.first_rank).text, remote->info.host);
    return true;
}

static void admit(struct engine *engine, struct remote *remote) {
    const struct remote_info *info = &remote->info;
    struct error reason;
    if ((info->node == NONE ? accept_attachment : accept_node)(engine, remote, &reason))
        return;
    journal_event(engine->options.journal, "refusal",
                  json_pack("{ss? ss?}", "host", info->host, "cause", reason.message));
    error_context(&reason, "the job refused %s on %s", info->node == NONE ? "a gend" : "a node",
                  info->host);
    journal_warning(engine->options.journal, "%s", reason.message);
    remote_dismiss(remote, EXIT_BAD_INPUT, &reason);
}

static void free_replica(struct engine *engine, int32_t index) {
    if (engine->replicas[index])
        worker_group_free(&engine->replicas[index]->workers);
    free(engine->replicas[index]);
    engine->replicas[index] = NULL;
}

// A replica's place is free once its remote is gone and its workers are reaped.
static void drop_lost(struct engine *engine) {
    for (struct remote *lost; (lost = remotes_take_lost(engine->options.remotes)); free(lost)) {
        supervisor_lose(&engine->supervisor, lost);
        for (int32_t i = 0; i < MAX_REPLICAS; i++)
            if (engine->replicas[i] && engine->replicas[i]->remote == lost)
                engine->replicas[i]->remote = NULL;
    }
    for (int32_t i = 0; i < MAX_REPLICAS; i++)
        if (engine->replicas[i] && !engine->replicas[i]->remote &&
            supervisor_vacate(&engine->supervisor, replica_rank(engine, i)))
            free_replica(engine, i);
}

void membership_check(struct engine *engine) {
    struct remotes *remotes = engine->options.remotes;
    remotes_check(remotes, engine->supervisor.timeout_seconds);
    drop_lost(engine);
    for (size_t i = 0; i < remotes->all.count; i++)
        if (!remotes->all.items[i]->assignment)
            admit(engine, remotes->all.items[i]);
}

int32_t membership_missing_node(const struct engine *engine) {
    const struct job *job = engine->options.job;
    for (int32_t node = 1; node < job->ranks / job->node_ranks; node++) {
        const struct remote *remote = shardd_of(engine, node * job->node_ranks)->remote;
        if (!remote || !remote->assigned)
            return node;
    }
    return NONE;
}

static const char *host_of(const struct engine *engine, int32_t rank) {
    return engine->board->workers[worker_number(ROLE_SHARDD, rank)].process.host;
}

// Two nodes on one host may see the same GPUs.
struct device_binding membership_binding(const struct engine *engine) {
    const struct job *job = engine->options.job;
    struct device_binding binding = {.shared_device = job->node_ranks > job->devices};
    for (int32_t rank = job->node_ranks; rank < job->ranks; rank += job->node_ranks) {
        binding.networked = engine->options.remotes->networked;
        for (int32_t other = 0; other < rank; other += job->node_ranks)
            binding.shared_device |= strcmp(host_of(engine, rank), host_of(engine, other)) == 0;
    }
    return binding;
}

bool membership_take_report(struct engine *engine, const struct remote *remote,
                            const struct message *message) {
    switch (message->type) {
    case MESSAGE_HEARTBEATS:
        for (int64_t i = 0; i < message->heartbeats.count; i++)
            supervisor_take_heartbeat(&engine->supervisor, remote, &message->heartbeats.items[i]);
        return true;
    case MESSAGE_EXITED:
        supervisor_take_exit(&engine->supervisor, remote, message->worker, message->exited);
        return true;
    default:
        return false;
    }
}

void membership_take_from_replica(struct engine *engine, struct process_id sender,
                                  const struct message *message) {
    struct replica *replica = engine->replicas[sender.rank - replica_rank(engine, 0)];
    struct event event;
    if (message->type == MESSAGE_STORED) {
        replica->unstored--;
    } else if (worker_group_receive(&replica->workers, sender, message, &event)) {
        if (event.kind == EVENT_JOINED)
            journal_event(engine->options.journal, "join",
                          supervisor_describe(&engine->supervisor, sender));
        replica_step(replica, event);
    }
}

void membership_forward_piece(const struct engine *engine, const struct message *piece) {
    for (int32_t i = 0; i < MAX_REPLICAS; i++)
        if (engine->replicas[i] && engine->replicas[i]->name == piece->request)
            worker_group_send(&engine->replicas[i]->workers, ROLE_SHARDD, 0, piece);
}

// One that was killed for its silence may do better next time; any other would only fail again.
void membership_handle_death(struct engine *engine, const struct worker_process *process,
                             const struct error *cause) {
    struct replica *replica = engine->replicas[process->id.rank - replica_rank(engine, 0)];
    if (replica->remote)
        remote_dismiss(replica->remote, process->kill_reason[0] ? RECONNECT : EXIT_FAILURE, cause);
    if (!replica->machine.lost)
        journal_warning(engine->options.journal, "%s; the job goes on without %s", cause->message,
                        process_name(ROLE_GEND, process->id.rank).text);
    replica_step(replica, (struct event){.kind = EVENT_REAPED, .role = ROLE_SHARDD});
}

void membership_advance_replicas(struct engine *engine) {
    for (int32_t i = 0; i < MAX_REPLICAS; i++) {
        struct replica *replica = engine->replicas[i];
        if (!replica || !replica->remote || replica->remote->loss[0])
            continue;
        // Only a spawn on this host can fail.
        worker_group_advance(&replica->workers, &(struct error){0});
        replica_follow(replica, &engine->workers, &engine->machine);
    }
}

void membership_free(struct engine *engine) {
    for (int32_t i = 0; i < MAX_REPLICAS; i++)
        free_replica(engine, i);
}
