// Writes the coordinator's part of the board.
#include "coordinator/engine/overview.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/job/partition.h"

void overview_show_job(struct board_overview *overview, const struct job *job, const char *task,
                       int64_t steps) {
    overview->pid = getpid();
    snprintf(overview->task, sizeof overview->task, "%s", task);
    overview->steps = steps;
    overview->ranks = job->ranks;
    overview->node_ranks = job->node_ranks;
    overview->devices = job->devices;
    overview->device = job->device;
    overview->model_count = job->model_count;
    memcpy(overview->region_bytes, job->plan.region_bytes, sizeof overview->region_bytes);
    for (int32_t i = 0; i < job->model_count; i++) {
        struct board_model *shown = &overview->models[i];
        int32_t stores[] = {job->models[i].base, job->models[i].adapters};
        memcpy(shown->name, job->models[i].name, sizeof shown->name);
        snprintf(shown->state, sizeof shown->state, "%s", model_state_name(STATE_RELEASED));
        shown->version = job->versions[i];
        for (int part = 0; part < 2 && stores[part] != NONE; part++) {
            const struct store *store = &job->stores[stores[part]];
            struct partition partition = partition_weights(job, store, 0);
            shown->bytes += partition_held(&partition, store->weights.sharded);
            shown->gathered_bytes += partition_held(&partition, false);
            shown->on_host = region_place(store->weights.region) == PLACE_HOST;
        }
    }
}

void overview_show_states(struct board_overview *overview, const struct machine *machine,
                          struct journal *journal) {
    for (int32_t model = 0; model < overview->model_count; model++) {
        struct board_model *shown = &overview->models[model];
        const char *state = model_state_name(machine_state(machine, model));
        shown->version = machine->cycle.versions[model];
        if (strcmp(state, shown->state) == 0)
            continue;
        snprintf(shown->state, sizeof shown->state, "%s", state);
        journal_event(journal, "state",
                      json_pack("{ss ss sI}", "model", shown->name, "state", state, "version",
                                (json_int_t)shown->version));
    }
}
