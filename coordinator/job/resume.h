// What an output folder holds of an earlier start, and whether this job may go on from it.
//
// resume.json marks a folder as a job's. It has the job's keys, resolved and as given, the digests
// of its inputs, what its first start settled, and its length once it has finished. Nothing binds a
// folder to that job until there is something to lose: a checkpoint, or a result.
#pragma once

#include "coordinator/tasks/run.h"

struct resumption {
    const struct setup *setup;
    json_t *inputs;         // digests, by name
    int64_t finished_steps; // of the result in the folder, or NONE

    // From resume_find.
    struct job job; // with the checkpoint to start from, if any
    struct position at;
    bool forks;           // that checkpoint is the one of resume_from
    bool drops_lookahead; // whose samples are not this job's
    json_t *warnings;     // an array of texts
};

// Refuses a folder that is not a job's, and has files that a job would overwrite.
bool resume_check_folder(const char *output_dir, struct error *error);

// Refuses a job that is not the one to which the folder is bound. Whatever it returns, call
// resume_close.
bool resume_open(struct resumption *resumption, const struct setup *setup, struct error *error);
void resume_close(struct resumption *resumption);

// Warns of a result that is damaged, which leaves the job unfinished.
bool resume_is_finished(const struct resumption *resumption);

// Finds the newest whole checkpoint, and sets aside any damaged ones after it. Without any, the job
// stands at its parent if it is a fork, and else at its start.
bool resume_find(struct resumption *resumption, struct error *error);

// Refuses models whose files have changed since resume_open. Call it before they are loaded again.
bool resume_check_models(const struct resumption *resumption, struct error *error);

// Writes resume.json.
bool resume_record(const struct resumption *resumption, struct error *error);
