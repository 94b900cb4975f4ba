// Walks the data's order, from the job's place in it.
#include "coordinator/tasks/prompts.h"

#include "common/base/number.h"

// A step that drops flat groups takes no fixed number of rows, so an epoch's end is nothing to it.
static int64_t rows_at(const struct run *run, struct cursor cursor) {
    if (run->config->algorithm.drop_flat_groups)
        cursor.position = 0;
    return run_batch_rows(run, cursor);
}

int64_t prompts_in_step(const struct run *run) {
    return rows_at(run, run->at.rows);
}

// So that a row which comes twice in a step has other random numbers each time.
static int64_t sampling_key(const struct run *run, int64_t round, int64_t steps_ahead) {
    return run->at.step + 1 + (round << 32) + (steps_ahead << 48);
}

static bool fill(const struct run *run, int round, struct trajectories *lookahead,
                 struct error *error) {
    const struct config *config = run->config;
    int64_t steps =
        smaller(config->generation.max_staleness, config->training.steps - (run->at.step + 1));
    struct cursor cursor = run->at.rows;
    size_t place = 0;
    for (int64_t ahead = 1; ahead <= steps; ahead++) {
        for (int64_t rows = rows_at(run, cursor); rows > 0; rows--, place += lookahead->group) {
            int64_t example = run_next_example(lookahead->dataset, &cursor);
            if (place == lookahead->count &&
                !trajectories_add(lookahead, example, sampling_key(run, round, ahead), error))
                return false;
        }
    }
    return true;
}

bool prompts_take(struct run *run, int64_t count, int round, struct trajectories *batch,
                  struct trajectories *lookahead, struct error *error) {
    int64_t begun = smaller(count, (int64_t)(lookahead->count / lookahead->group));
    trajectories_move_first(lookahead, begun, batch);
    for (int64_t i = 0; i < count; i++) {
        int64_t example = run_next_example(batch->dataset, &run->at.rows);
        if (i >= begun && !trajectories_add(batch, example, sampling_key(run, round, 0), error))
            return false;
    }
    return fill(run, round, lookahead, error);
}
