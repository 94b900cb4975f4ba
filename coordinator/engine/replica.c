// Supplies a replica with weights, and takes it through its cycles.
#include "coordinator/engine/replica.h"

#include <string.h>

#include "common/base/clock.h"

enum { MOST_UNSTORED = 16 }; // enough to fill a link, and few for a ping to wait behind
static const double PUNCTUAL_SHARE = 0.2; // of a cycle

void replica_step(struct replica *replica, struct event event) {
    struct commands commands;
    machine_step(&replica->machine, event, &commands);
    for (int32_t i = 0; i < commands.count; i++)
        worker_group_command(&replica->workers, &replica->machine, &(struct close_request){0},
                             commands.items[i]);
}

bool replica_serves(const struct replica *replica) {
    return replica->remote && replica->machine.state == CYCLE_LENT &&
           replica->machine.cycle_id == replica->followed && replica->machine.ranks[0].leased;
}

static void track_punctuality(struct replica *replica, uint64_t cycle_id) {
    double now = clock_now();
    if (replica->followed && replica->followed != cycle_id)
        replica->punctual = replica->granted && replica->granted - replica->opened <
                                                    PUNCTUAL_SHARE * (now - replica->opened);
    if (replica->followed != cycle_id) {
        replica->followed = cycle_id;
        replica->opened = now;
        replica->granted = 0;
    }
    if (!replica->granted && replica_serves(replica))
        replica->granted = now;
}

// Replicas are spread over the ranks of the leader's host. Returns whether all pieces are there.
static bool supply(struct replica *replica, const struct worker_group *leader, int64_t version) {
    int64_t count = pieces_count(&replica->job);
    pieces_set_version(&replica->job, &replica->asked, version);
    for (; replica->asked.count < count && replica->unstored < MOST_UNSTORED; replica->unstored++) {
        struct piece_label label = {.version = version,
                                    .number = replica->asked.count++,
                                    .slot = replica->sent++ % MOST_UNSTORED};
        struct piece_body body = {
            &label, .ring = {replica->ring.text, (int64_t)strlen(replica->ring.text)}};
        worker_group_send(
            leader, ROLE_SHARDD, replica->workers.first_rank % leader->job->node_ranks,
            &(struct message){.type = MESSAGE_READ, .request = replica->name, .piece = body});
    }
    return replica->unstored == 0;
}

void replica_follow(struct replica *replica, const struct worker_group *leader,
                    const struct machine *machine) {
    uint64_t cycle_id = machine_lent_cycle(machine, PURPOSE_GENERATE);
    struct machine *own = &replica->machine;
    track_punctuality(replica, cycle_id);
    if (own->cycle_id != replica->followed)
        replica_step(replica, (struct event){.kind = EVENT_CLOSE});

    int64_t version = machine->cycle.versions[leader->job->generator];
    if (!cycle_id || own->state != CYCLE_IDLE ||
        !worker_group_is_whole(&replica->workers, ROLE_SHARDD) || !supply(replica, leader, version))
        return;
    own->cycle_id = machine->cycle_id - 1;
    own->cycle.versions[0] = version;
    replica_step(
        replica,
        (struct event){.kind = EVENT_OPEN, .purpose = PURPOSE_GENERATE, .models = model_bit(0)});
}
