// Opens the data of a job as the coordinator does, and shows it as text.
#pragma once

#include "coordinator/data/dataset.h"

struct job {
    struct config_jobs jobs;
    struct tokenizer *tokenizer;
    struct datasets data;
    bool lenient; // for job_open_data
};

// On failure too, the caller closes the job.
bool job_open(const char *path, struct job *job, struct error *error);
bool job_open_data(struct job *job, struct error *error); // again, from what its files now hold
void job_close(struct job *job);

// Appends the sample decoded, with what is trained in square brackets.
void show_sample(const struct tokenizer *tokenizer, const struct sample *sample,
                 struct buffer *text);
