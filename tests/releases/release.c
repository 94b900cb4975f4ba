// Finds the stored releases.
#include "tests/releases/release.h"

#include <glob.h>

struct paths paths_matching(const char *pattern) {
    glob_t found;
    cr_assert(glob(pattern, 0, NULL, &found) == 0, "there is no %s", pattern);
    struct paths paths = {kept(NEW(const char *, found.gl_pathc)), found.gl_pathc};
    for (size_t i = 0; i < paths.count; i++)
        paths.items[i] = formatted("%s", found.gl_pathv[i]);
    globfree(&found);
    return paths;
}

const char *last_name(const char *path) {
    return strrchr(path, '/') + 1;
}

struct paths stored_releases(void) {
    return paths_matching(source_path("tests/fixtures/releases/*"));
}

struct job *program_new(const char *name, const char *path) {
    struct job *job = kept(NEW(struct job, 1));
    job->name = name;
    return job_argument(job, path);
}
