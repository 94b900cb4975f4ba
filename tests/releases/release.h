// The releases that record.py has stored, each in a folder of tests/fixtures/releases.
#pragma once

#include "tests/jobs/job.h"

struct paths {
    const char **items;
    size_t count;
};

// What matches a glob, which something must. The paths last until the test ends.
struct paths paths_matching(const char *pattern);
const char *last_name(const char *path);

struct paths stored_releases(void); // their folders

// Any program, to be run as a job is: in the scratch folder, and under a deadline.
struct job *program_new(const char *name, const char *path);
