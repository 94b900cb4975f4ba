// Reads and writes a job's first start.
#include "coordinator/setup/first_start.h"

#include "common/base/file.h"
#include "common/checkpoint/checkpoint.h"
#include "coordinator/setup/parent.h"
#include "coordinator/text/chat.h"

// A checkpoint may have been taken to a folder without its record. Only the releases that kept no
// first start kept no digest of the rows alone.
static bool is_from_a_lenient_release(const char *output_dir, int64_t step) {
    char *folder = checkpoint_path(output_dir, step, "");
    struct checkpoint *checkpoint = checkpoint_open(folder, &(struct error){0});
    const json_t *inputs = checkpoint ? json_object_get(checkpoint->manifest, "inputs") : NULL;
    bool lenient = !json_object_get(inputs, "data.train.rows");
    checkpoint_close(checkpoint);
    free(folder);
    return lenient;
}

static struct first_start read_folder(const char *output_dir) {
    char *path = path_join(output_dir, RESUME_FILE);
    json_t *record = file_read_json(path, MAX_RESUME_BYTES, 0, &(struct error){0});
    const json_t *own = json_object_get(record, "resume");
    step_list steps = checkpoint_list(output_dir, "");
    bool bound = json_object_get(own, "finished_steps") || steps.count > 0;
    struct first_start first = {chat_clock_now(), {json_object(), bound}, bound, bound};

    json_int_t clock;
    json_t *commits;
    int lenient;
    if (bound && json_unpack(json_object_get(own, "first_start"), "{sI so sb}", "clock", &clock,
                             "hub_commits", &commits, "lenient", &lenient) == 0) {
        first.clock = clock;
        first.lenient = lenient;
        json_object_update(first.commits.by_name, commits);
    } else if (!record && steps.count > 0) {
        first.lenient = is_from_a_lenient_release(output_dir, steps.items[0]);
    }
    ARRAY_FREE(&steps);
    json_decref(record);
    free(path);
    return first;
}

struct first_start first_start_read(const char *output_dir, const char *parent) {
    struct first_start first = read_folder(output_dir);
    char *other_dir = parent && !first.bound ? parent_job_folder(parent) : NULL;
    if (other_dir) {
        first_start_free(&first);
        first = read_folder(other_dir);
        first.bound = false;
        first.commits.resuming = false; // a name that the other job did not have is looked up
    }
    free(other_dir);
    return first;
}

void first_start_free(struct first_start *first) {
    json_decref(first->commits.by_name);
}

json_t *first_start_to_json(const struct first_start *first) {
    return json_pack("{sI sO sb}", "clock", (json_int_t)first->clock, "hub_commits",
                     first->commits.by_name, "lenient", first->lenient);
}
