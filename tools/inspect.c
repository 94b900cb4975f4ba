// inspect: shows a job, whether it is running, stuck or ended, compares jobs, or checks a
// checkpoint.
#include <getopt.h>
#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/base/file.h"
#include "common/checkpoint/checkpoint.h"
#include "common/control/status.h"
#include "common/terminal/terminal.h"
#include "tools/inspection/checkpoint_view.h"
#include "tools/inspection/comparison.h"
#include "tools/inspection/comparison_view.h"
#include "tools/inspection/job_view.h"
#include "tools/inspection/process_state.h"

static const char usage[] =
    "usage: inspect OUTPUT_DIR [--json] [--watch]\n"
    "       inspect OUTPUT_DIR OUTPUT_DIR... [--json] [--html FILE]\n"
    "       inspect OUTPUT_DIR/checkpoints/step-N [--json]\n"
    "\n"
    "Shows a Baton job's models, shards, leases, memory and processes, and who is waiting for\n"
    "whom, without disturbing it. Given several jobs, it shows how their keys differ, and\n"
    "their results side by side. Given a checkpoint, it checks every digest.\n"
    "\n"
    "  --html FILE  also writes a page with the jobs' curves overlaid\n"
    "  --json       prints JSON; with --watch, a line for each reading\n"
    "  --watch      reads again every second, until the job ends\n"
    "  --version\n";

struct arguments {
    char *const *folders; // ends with NULL
    const char *html;
    bool json, watch;
};

static bool compares(const struct arguments *arguments) {
    return arguments->html || arguments->folders[1];
}

// Returns the exit status if there is nothing more to do, and else NONE.
static int parse_arguments(int argc, char **argv, struct arguments *arguments) {
    static const struct option options[] = {
        {"json", no_argument, NULL, 'j'},       {"watch", no_argument, NULL, 'w'},
        {"html", required_argument, NULL, 'p'}, {"help", no_argument, NULL, 'h'},
        {"version", no_argument, NULL, 'v'},    {0}};
    int option;
    while ((option = getopt_long(argc, argv, "h", options, NULL)) > 0 && strchr("jwp", option)) {
        arguments->json |= option == 'j';
        arguments->watch |= option == 'w';
        if (option == 'p')
            arguments->html = optarg;
    }
    if (option == 'h' || option == 'v') {
        fputs(option == 'h' ? usage : "inspect (Baton) " BATON_VERSION "\n", stdout);
        return EXIT_SUCCESS;
    }
    arguments->folders = argv + optind;
    if (option == -1 && optind < argc && !(arguments->watch && compares(arguments)))
        return NONE;
    fputs(usage, stderr);
    return EXIT_BAD_INPUT;
}

typedef void viewer(struct buffer *page, const char *folder, json_t *facts);

static void print(struct arguments arguments, viewer *view, json_t *facts) {
    struct buffer page = {0};
    if (arguments.json) {
        json_dumpf(facts, stdout,
                   JSON_ENSURE_ASCII | JSON_REAL_PRECISION(15) |
                       (arguments.watch ? 0 : JSON_INDENT(2)));
        buffer_printf(&page, "\n");
    } else {
        if (arguments.watch)
            buffer_printf(&page, terminal_is_live(stdout) ? "\033[H\033[J" : "\n");
        view(&page, arguments.folders[0], facts);
    }
    fputs(page.data, stdout);
    fflush(stdout);
    buffer_free(&page);
}

// A pipeline's folder, or one of many runs, is no job itself but has jobs in it.
static void hint_at_a_job(const char *folder, struct error *error) {
    char *pattern = path_join(folder, "*/status.json");
    glob_t found;
    if (glob(pattern, 0, NULL, &found) == 0) {
        *strrchr(found.gl_pathv[0], '/') = '\0';
        error_hint(error, "give one of the jobs inside it, such as %s", found.gl_pathv[0]);
    }
    globfree(&found);
    free(pattern);
}

static json_t *read_status(const char *folder, struct error *error) {
    json_t *status = status_read(folder, error);
    if (json_is_array(json_object_get(status, "processes")))
        return status;
    if (status) {
        error_set(error, "its status.json is another program's");
        error_hint(error, "give the output_dir of a job");
    }
    json_decref(status);
    error_context(error, "%s is not the folder of a job", folder);
    hint_at_a_job(folder, error);
    return NULL;
}

// Returns whether every worker has beaten meanwhile. A folder that is gone leaves NULL.
static bool read_again(const char *folder, json_t **status, double seconds, struct error *error) {
    usleep((useconds_t)(seconds * 1e6));
    json_t *earlier = *status;
    *status = read_status(folder, error);
    bool all_beat = process_state_add(*status, earlier, seconds);
    json_decref(earlier);
    return all_beat;
}

static bool inspect_job(struct arguments arguments, struct error *error) {
    enum { FIRST_READINGS = 4 }; // people's first view waits until it can tell who is silent
    json_t *status = read_status(arguments.folders[0], error);
    bool settled = process_state_add(status, NULL, 0) || arguments.json;
    for (int reading = 0; !settled && reading < FIRST_READINGS; reading++)
        settled =
            read_again(arguments.folders[0], &status, SILENCE_SECONDS / FIRST_READINGS, error);
    while (status) {
        print(arguments, job_view, status);
        if (!arguments.watch || !json_is_true(json_object_get(status, "running"))) {
            json_decref(status);
            return true;
        }
        read_again(arguments.folders[0], &status, 1, error);
    }
    return false;
}

static bool inspect_checkpoint(struct arguments arguments, struct error *error) {
    json_t *contents = checkpoint_read_shards(arguments.folders[0], error);
    if (!contents)
        return false;
    print(arguments, checkpoint_view, contents);
    bool whole = json_is_true(json_object_get(contents, "whole"));
    json_decref(contents);
    if (whole)
        return true;
    error_set(error, "%s is damaged", arguments.folders[0]);
    return error_hint(error, "copy it again, or use an earlier checkpoint");
}

static void view_comparison(struct buffer *page, const char *folder, json_t *comparison) {
    (void)folder;
    comparison_view(page, comparison);
}

static bool compare_jobs(struct arguments arguments, struct error *error) {
    json_t *comparison = comparison_new();
    bool ok = true;
    for (char *const *folder = arguments.folders; ok && *folder; folder++) {
        json_t *status = read_status(*folder, error);
        ok = status && comparison_add(comparison, *folder, status, error);
        json_decref(status);
    }
    comparison_finish(comparison);
    ok = ok && (!arguments.html || comparison_write_page(arguments.html, comparison, error));
    json_object_del(comparison, "curves");
    if (ok)
        print(arguments, view_comparison, comparison);
    json_decref(comparison);
    return ok;
}

int main(int argc, char **argv) {
    struct arguments arguments = {0};
    struct error error;
    int status = parse_arguments(argc, argv, &arguments);
    if (status != NONE)
        return status;
    if (compares(&arguments))
        status = compare_jobs(arguments, &error) ? EXIT_SUCCESS : EXIT_BAD_INPUT;
    else if (checkpoint_is_in(arguments.folders[0]))
        status = inspect_checkpoint(arguments, &error) ? EXIT_SUCCESS : EXIT_FAILURE;
    else
        status = inspect_job(arguments, &error) ? EXIT_SUCCESS : EXIT_BAD_INPUT;
    if (status != EXIT_SUCCESS)
        terminal_error(&error);
    return status;
}
