// coordinator: reads run.json, and runs, plans, previews or evaluates its jobs.
#include <getopt.h>
#include <stdio.h>
#include <string.h>

#include "common/terminal/terminal.h"
#include "coordinator/events/signals.h"
#include "coordinator/job/cluster.h"
#include "coordinator/job/evaluate.h"
#include "coordinator/job/lifecycle.h"
#include "coordinator/job/preview.h"
#include "coordinator/job/resume.h"
#include "coordinator/plan/describe.h"

static const char usage[] =
    "usage: coordinator --config run.json [--set KEY.PATH=VALUE]...\n"
    "                   [--plan | --preview [N] | --evaluate [MODEL]]\n"
    "\n"
    "Trains a language model with Baton. The same command again resumes the job.\n"
    "\n"
    "  --config FILE   the job, or a pipeline of jobs, in JSON or YAML\n"
    "  --set KEY=VALUE overrides one key; VALUE is JSON, or else text\n"
    "  --plan          checks what is at hand, prints the memory plan and exits\n"
    "  --preview [N]   prints the first N rows (3) as the model will see them, and exits\n"
    "  --evaluate [MODEL]\n"
    "                  prints the job's evaluation of a model, by default its newest checkpoint\n"
    "  --reference     prints every key, in Markdown\n"
    "  --schema        prints the JSON Schema of run.json\n"
    "  --version\n";

struct arguments {
    const char *path;
    ARRAY(const char *) settings;
    bool only_plan, evaluates;
    const char *model;    // to evaluate, or NULL
    int64_t preview_rows; // 0 without --preview
};

static int print_and_free(char *text) {
    fputs(text, stdout);
    free(text);
    return EXIT_SUCCESS;
}

static int refuse_arguments(const struct error *error) {
    terminal_error(error);
    return EXIT_BAD_INPUT;
}

// getopt takes an optional value only after "=", so one that follows a space is taken here.
static const char *optional_value(char **argv) {
    return !optarg && argv[optind] && argv[optind][0] != '-' ? argv[optind++] : optarg;
}

static bool parse_preview(const char *text, int64_t *rows, struct error *error) {
    *rows = text ? strtoll(text, NULL, 10) : PREVIEW_USUAL_ROWS;
    if (!text || (*rows > 0 && !text[strspn(text, "0123456789")]))
        return true;
    error_set(error, "--preview takes a number of rows from 1, not \"%s\"", text);
    return error_hint(error, "write: coordinator --config run.json --preview 10");
}

// Returns the exit status if there is nothing more to do, and else NONE.
static int parse_arguments(int argc, char **argv, struct arguments *arguments) {
    static const struct option options[] = {
        {"config", required_argument, NULL, 'c'},   {"set", required_argument, NULL, 's'},
        {"plan", no_argument, NULL, 'p'},           {"reference", no_argument, NULL, 'r'},
        {"schema", no_argument, NULL, 'j'},         {"help", no_argument, NULL, 'h'},
        {"version", no_argument, NULL, 'v'},        {"preview", optional_argument, NULL, 'w'},
        {"evaluate", optional_argument, NULL, 'e'}, {0}};
    struct error error;
    for (int option; (option = getopt_long(argc, argv, "h", options, NULL)) != -1;) {
        switch (option) {
        case 'c':
            arguments->path = optarg;
            break;
        case 's':
            ARRAY_PUSH(&arguments->settings, optarg);
            break;
        case 'p':
            arguments->only_plan = true;
            break;
        case 'w':
            if (!parse_preview(optional_value(argv), &arguments->preview_rows, &error))
                return refuse_arguments(&error);
            break;
        case 'e':
            arguments->evaluates = true;
            arguments->model = optional_value(argv);
            break;
        case 'r':
            return print_and_free(config_reference());
        case 'j':
            return print_and_free(config_schema());
        case 'h':
            return print_and_free(text_copy(usage));
        case 'v':
            return print_and_free(text_copy("coordinator (Baton) " BATON_VERSION "\n"));
        default:
            fputs(usage, stderr);
            return EXIT_BAD_INPUT;
        }
    }
    if (arguments->only_plan + (arguments->preview_rows > 0) + arguments->evaluates > 1) {
        error_set(&error, "give one of --plan, --preview and --evaluate");
        return refuse_arguments(&error);
    }
    if (arguments->path && optind == argc)
        return NONE;
    if (optind < argc)
        error_set(&error, "%s has no option before it", argv[optind]);
    else
        error_set(&error, "--config is missing");
    error_hint(&error, "write: coordinator --config run.json --set KEY.PATH=VALUE; see --help");
    return refuse_arguments(&error);
}

static bool check_job(const struct config_jobs *jobs, size_t index, bool only_plan,
                      struct error *error) {
    if (!resume_check_folder(jobs->items[index].output_dir, error))
        return false;
    struct setup *setup =
        setup_open(jobs, index, only_plan ? SETUP_TO_PLAN : SETUP_TO_CHECK, error);
    if (setup && only_plan) {
        printf("%s%s: ", index ? "\n" : "",
               setup->config.name ? setup->config.name : task_name(setup->config.task));
        plan_print(stdout, &setup->job, &setup->request);
    }
    setup_close(setup);
    return setup != NULL;
}

static bool check_jobs(const struct config_jobs *jobs, bool only_plan, struct error *error) {
    for (size_t i = 0; i < jobs->count; i++)
        if (!check_job(jobs, i, only_plan, error))
            return false;
    return true;
}

static int preview_jobs(const struct config_jobs *jobs, int64_t rows, struct error *error) {
    for (size_t i = 0; i < jobs->count; i++)
        if (!preview_print(jobs, i, rows, error))
            return EXIT_BAD_INPUT;
    return EXIT_SUCCESS;
}

static int run_jobs(const struct config_jobs *jobs, const char *config_path,
                    struct remotes *remotes, struct error *error) {
    // A mistake in a pipeline's last job is found before its first has run.
    bool sound = jobs->count == 1 ? resume_check_folder(jobs->items[0].output_dir, error)
                                  : check_jobs(jobs, false, error);
    int status = sound ? EXIT_SUCCESS : EXIT_BAD_INPUT;
    for (size_t i = 0; status == EXIT_SUCCESS && i < jobs->count; i++) {
        struct setup *setup = setup_open(jobs, i, SETUP_TO_RUN, error);
        status = setup ? lifecycle_run(setup, config_path, remotes, error) : EXIT_BAD_INPUT;
        setup_close(setup);
    }
    return status;
}

static int run_command(struct config_jobs *jobs, const struct arguments *arguments,
                       struct remotes *remotes, struct error *error) {
    if (arguments->preview_rows)
        return preview_jobs(jobs, arguments->preview_rows, error);
    if (arguments->evaluates)
        return evaluate_run(jobs, arguments->model, error);
    struct cluster cluster;
    if (!cluster_settle(&cluster, jobs, arguments->only_plan, error))
        return EXIT_BAD_INPUT;
    if (arguments->only_plan)
        return check_jobs(jobs, true, error) ? EXIT_SUCCESS : EXIT_BAD_INPUT;
    if (cluster.node > 0)
        return cluster_follow(&cluster, error);
    return cluster_lead(&cluster, jobs, remotes, error)
               ? run_jobs(jobs, arguments->path, remotes, error)
               : EXIT_BAD_INPUT;
}

int main(int argc, char **argv) {
    struct arguments arguments = {0};
    int status = parse_arguments(argc, argv, &arguments);
    if (status == NONE) {
        struct config_jobs jobs;
        struct remotes remotes = {0};
        struct error error;
        signals_install();
        status = EXIT_BAD_INPUT;
        if ((arguments.only_plan ? config_load_to_plan
                                 : config_load)(arguments.path, arguments.settings.items,
                                                arguments.settings.count, &jobs, &error)) {
            terminal_text(jobs.notices.data ? jobs.notices.data : "");
            status = run_command(&jobs, &arguments, &remotes, &error);
            config_jobs_free(&jobs);
        }
        if (status != EXIT_SUCCESS)
            terminal_error(&error);
        if (status == EXIT_BAD_INPUT && signals_stop()) // the preparation was cut short
            status = 128 + signals_stop();
        remotes_close(&remotes, status, status == EXIT_SUCCESS ? NULL : &error);
    }
    ARRAY_FREE(&arguments.settings);
    return status;
}
