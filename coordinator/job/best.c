// Ranks checkpoints by one figure of one set's evaluations.
#include "coordinator/job/best.h"

#include <string.h>
#include <unistd.h>

#include "common/base/file.h"
#include "common/base/text.h"
#include "common/checkpoint/checkpoint.h"
#include "coordinator/output/line.h"

struct ranking {
    const char *set;    // NULL where the sets have no names
    const char *figure; // NULL for the usual one
};

static struct ranking ranking_of(const struct config *config) {
    const struct config_mixture *sets = &config->data.sets;
    const char *given = config->checkpoint.best_by;
    for (size_t i = 0; given && i < sets->count; i++) {
        const char *name = sets->items[i].name;
        if (text_starts_with(given, name) && given[strlen(name)] == '/')
            return (struct ranking){name, given + strlen(name) + 1};
    }
    return (struct ranking){sets->count ? sets->items[0].name : NULL, given};
}

static const char *usual_figure(const json_t *line) {
    if (json_object_get(line, "reward"))
        return "reward";
    return json_object_get(line, "teacher_kl") ? "teacher_kl" : "loss";
}

// "KEY", or "OBJECT/KEY". NULL if the line has no such number, and JSON's null if it is not finite.
static const json_t *find_figure(const json_t *line, const char *figure) {
    const char *slash = strchr(figure, '/');
    const json_t *value =
        slash ? json_object_get(json_object_getn(line, figure, slash - figure), slash + 1)
              : json_object_get(line, figure);
    return json_is_number(value) || json_is_null(value) ? value : NULL;
}

static bool prefers_lowest(const struct config *config, const char *figure) {
    static const char *const costs[] = {"loss", "perplexity", "teacher_kl"};
    if (config->checkpoint.best_is != BEST_IS_AUTO)
        return config->checkpoint.best_is == BEST_IS_LOWEST;
    for (size_t i = 0; i < COUNT_OF(costs); i++)
        if (strcmp(figure, costs[i]) == 0)
            return true;
    return false;
}

// More is better.
static double score_of(const struct config *config, const json_t *line) {
    struct ranking ranking = ranking_of(config);
    const char *figure = ranking.figure ? ranking.figure : usual_figure(line);
    const json_t *value = find_figure(line, figure);
    if (!line_is_of_set(line, ranking.set) || !json_is_number(value))
        return -INFINITY;
    return prefers_lowest(config, figure) ? -json_number_value(value) : json_number_value(value);
}

static void list_figure(void *names, const char *name, double value) {
    (void)value;
    buffer_printf(names, "%s%s", ((struct buffer *)names)->bytes ? ", " : "", name);
}

bool best_check(const struct run *run, struct error *error) {
    struct ranking ranking = ranking_of(run->config);
    const json_t *lines = journal_evaluations(run->journal);
    json_t *latest = NULL;
    for (size_t i = 0; i < json_array_size(lines); i++)
        if (line_is_of_set(json_array_get(lines, i), ranking.set))
            latest = json_array_get(lines, i);
    // A reward may give an extra for some samples only.
    if (!latest || !ranking.figure || find_figure(latest, ranking.figure) ||
        text_starts_with(ranking.figure, "reward_extras/"))
        return true;
    struct buffer names = {0};
    line_visit(latest, "", list_figure, &names);
    error_set(error, "checkpoint.best_by is \"%s\", and the evaluation has no such figure",
              run->config->checkpoint.best_by);
    error_hint(error, "it has %s", names.data);
    buffer_free(&names);
    return false;
}

static bool has_checkpoint(const struct config *config, int64_t step) {
    char *path = checkpoint_path(config->output_dir, step, "");
    bool exists = path_exists(path);
    free(path);
    return exists;
}

int64_t best_step(const struct run *run, const int64_t *coming, size_t coming_count) {
    const json_t *lines = journal_evaluations(run->journal);
    int64_t best = 0;
    double best_score = -INFINITY;
    for (size_t i = 0; i < json_array_size(lines); i++) {
        int64_t step = line_step(json_array_get(lines, i));
        double score = score_of(run->config, json_array_get(lines, i));
        bool is_coming = false;
        for (size_t j = 0; j < coming_count; j++)
            is_coming |= coming[j] == step;
        if (step && score > best_score && (is_coming || has_checkpoint(run->config, step))) {
            best = step;
            best_score = score;
        }
    }
    return best;
}

// A reader finds the old target or the new, and never none.
static bool replace_link(const char *path, const char *target, struct error *error) {
    char *fresh = text_format("%s.partial", path);
    unlink(fresh);
    bool ok =
        (symlink(target, fresh) == 0 || error_system(error, "cannot make the link %s", path)) &&
        path_commit(fresh, path, error);
    unlink(fresh);
    free(fresh);
    return ok;
}

bool best_link(const struct run *run, struct error *error) {
    int64_t step = best_step(run, NULL, 0);
    char *path = path_join(run->config->output_dir, "checkpoints/best");
    char *target = text_format("step-%lld", (long long)step), now[32] = "";
    bool is_link = readlink(path, now, sizeof now - 1) >= 0, ok = true;
    if (step && strcmp(now, target) != 0)
        ok = replace_link(path, target, error);
    else if (!step && is_link)
        ok = unlink(path) == 0 || error_system(error, "cannot remove %s", path);
    free(target);
    free(path);
    return ok;
}
