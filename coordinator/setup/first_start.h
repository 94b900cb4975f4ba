// What a job settles at its first start and keeps at every later one, so that its names and
// templates go on meaning the same. It is stored in resume.json.
#pragma once

#include "coordinator/hub/hub.h"

#define RESUME_FILE "resume.json"

enum { MAX_RESUME_BYTES = 16 << 20 };

struct first_start {
    int64_t clock; // of the chat templates
    struct hub_commits commits;
    // The job was begun by a release that kept none of this, and that passed over some parts of
    // rows and models. It goes on as it began, and those parts are named in warnings.
    bool lenient;
    bool bound; // output_dir has a checkpoint or a result
};

// That of the job to which `output_dir` is bound, or else that of the job which wrote the
// checkpoint `parent`, or else a new one. `parent` may be NULL. It is for resume_open to refuse a
// record that cannot be read.
struct first_start first_start_read(const char *output_dir, const char *parent);
void first_start_free(struct first_start *first);

json_t *first_start_to_json(const struct first_start *first); // for "resume"."first_start"
