// Finds a fork's parent, and the job that it belongs to.
#include "coordinator/setup/parent.h"

#include <libgen.h>
#include <string.h>

#include "common/base/file.h"
#include "common/checkpoint/checkpoint.h"

char *parent_folder(const struct config *config) {
    if (!config->resume_from)
        return NULL;
    char *real = realpath(config->resume_from, NULL);
    return real ? real : text_copy(config->resume_from);
}

char *parent_job_folder(const char *parent) {
    char *copy = text_copy(parent), *above = dirname(copy);
    bool is_in_place = strcmp(strrchr(above, '/'), "/checkpoints") == 0;
    char *folder = is_in_place ? text_copy(dirname(above)) : NULL;
    free(copy);
    return folder;
}

static bool is_own(const char *parent, const char *output_dir) {
    char *theirs = parent_job_folder(parent), *ours = realpath(output_dir, NULL);
    bool same = theirs && ours && strcmp(theirs, ours) == 0;
    free(theirs);
    free(ours);
    return same;
}

bool parent_check(const char *parent, const char *output_dir, bool is_bound, struct error *error) {
    if (is_own(parent, output_dir)) {
        error_set(error, "resume_from: %s is in this job's own output_dir", parent);
        return error_hint(error, "a fork needs a new output_dir; a job resumes in its own without "
                                 "resume_from");
    }
    if (is_bound || checkpoint_is_in(parent))
        return true;
    error_set(error, "resume_from: %s is not %s", parent,
              path_exists(parent) ? "a checkpoint" : "there");
    return error_hint(error, "name a folder such as RUN/checkpoints/step-100; to start afresh from "
                             "a model's weights, give it as model");
}
