// The model that --evaluate measures, and where its job stood when it was written.
#pragma once

#include "coordinator/job/held_checkpoint.h"
#include "coordinator/tasks/run.h"

struct evaluated_model {
    char *name;          // for the user: a folder or a hub name
    char *path;          // to load it from, which for a checkpoint is in the scratch folder
    bool needs_job_base; // it is an adapter that does not say, or no longer says, where its base is
    struct position at;  // zero for a model that no job wrote
    held_files held;
};

// `asked` is a folder or a hub name; or NULL for the job's newest checkpoint, or else its result.
// Whatever it returns, call evaluated_model_close.
bool evaluated_model_open(struct evaluated_model *model, const struct config *config,
                          const char *asked, const char *scratch, struct error *error);
void evaluated_model_close(struct evaluated_model *model);

// Puts it in the place of the job's `model`, which stays the reference. The job's own tokenizer,
// template and end token still apply.
void evaluated_model_substitute(const struct evaluated_model *model, struct config *config);
