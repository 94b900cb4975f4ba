// Loads configurations written inline.
#include "tests/config/loading.h"

#include <limits.h>

static struct config_jobs loaded;

__attribute__((destructor)) static void release(void) {
    config_jobs_free(&loaded);
}

const char *json_file(const char *name, const char *text) {
    char *json = text_copy(text);
    for (char *quote = json; (quote = strchr(quote, '\''));)
        *quote = '"';
    const char *path = scratch_file(name, json);
    free(json);
    return path;
}

struct config_jobs *try_load_file(const char *path, const char *const *settings,
                                  struct error *error) {
    size_t count = 0;
    while (settings && settings[count])
        count++;
    release();
    return config_load(path, settings, count, &loaded, error) ? &loaded : NULL;
}

struct config_jobs *try_load(const char *text, const char *const *settings, struct error *error) {
    return try_load_file(json_file("run.json", text), settings, error);
}

struct config_jobs *load_jobs(const char *text, const char *const *settings) {
    struct error error;
    assert_ok(try_load(text, settings, &error));
    return &loaded;
}

struct config *load(const char *text, const char *const *settings) {
    return load_jobs(text, settings)->items;
}

const char *resolved_path(const char *relative) {
    char folder[PATH_MAX];
    cr_assert(realpath(scratch_path("."), folder));
    return formatted("%s%s%s", folder, relative[0] ? "/" : "", relative);
}

void assert_mistakes(const struct mistake *mistakes, size_t count) {
    for (const struct mistake *mistake = mistakes; mistake < mistakes + count; mistake++) {
        struct error error;
        if (try_load(mistake->text, NULL, &error)) {
            cr_expect_fail("accepted: %s", mistake->text);
            continue;
        }
        cr_expect(strstr(error.message, "run.json") && strstr(error.message, mistake->message),
                  "\"%s\" lacks \"%s\"", error.message, mistake->message);
        cr_expect(error.hint[0] && strstr(error.hint, mistake->hint),
                  "%s: the hint \"%s\" lacks \"%s\"", error.message, error.hint, mistake->hint);
    }
}
