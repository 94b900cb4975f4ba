// Starts the coordinator as a user would, reads what it writes, and checks that it cleans up.
#include "tests/jobs/job.h"

#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "common/base/file.h"

static ARRAY(void *) blocks;
static ARRAY(json_t *) values;

__attribute__((destructor)) static void release_kept(void) {
    for (size_t i = 0; i < blocks.count; i++)
        free(blocks.items[i]);
    for (size_t i = 0; i < values.count; i++)
        json_decref(values.items[i]);
    ARRAY_FREE(&blocks);
    ARRAY_FREE(&values);
}

void *kept(void *block) {
    ARRAY_PUSH(&blocks, block);
    return block;
}

json_t *kept_json(json_t *value) {
    ARRAY_PUSH(&values, value);
    return value;
}

static struct buffer read_if_there(const char *path) {
    struct error error;
    struct buffer contents = {0};
    buffer_append(&contents, "", 0);
    if (path_exists(path))
        assert_ok(file_read(path, SIZE_MAX, &contents, &error));
    return contents;
}

const char *file_text(const char *path) {
    return kept(read_if_there(path).data);
}

static json_t *parse(const char *text, size_t bytes) {
    json_error_t error;
    json_t *value = json_loadb(text, bytes, JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, &error);
    cr_assert(value, "%s in %.*s", error.text, (int)bytes, text);
    return value;
}

double number_at(const json_t *object, const char *key) {
    const json_t *value = json_object_get(object, key);
    cr_assert(json_is_number(value), "no number \"%s\" in %s", key,
              (char *)kept(json_dumps(object, 0)));
    return json_number_value(value);
}

const char *text_at(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    cr_assert(text, "no string \"%s\" in %s", key, (char *)kept(json_dumps(object, 0)));
    return text;
}

static char *with_double_quotes(const char *format, va_list arguments) {
    char *text = NULL;
    INVARIANT(vasprintf(&text, format, arguments) >= 0);
    for (char *quote = text; (quote = strchr(quote, '\''));)
        *quote = '"';
    return kept(text);
}

// The job's own files lie beside `output_dir`.
static const char *beside(const struct job *job, const char *suffix) {
    return scratch_path(formatted("%s.%s", job->name, suffix));
}

void link_fixtures(void) {
    if (path_exists(scratch_path("models")))
        return;
    cr_assert(symlink(source_path("tests/fixtures/models"), scratch_path("models")) == 0);
    cr_assert(symlink(source_path("tests/fixtures/jobs"), scratch_path("data")) == 0);
}

struct job *job_from_json(const char *name, json_t *config) {
    link_fixtures();
    struct job *job = kept(NEW(struct job, 1));
    job->name = formatted("%s", name);
    json_t *whole = kept_json(json_pack("{ssss}", "output_dir", name, "device", "cpu"));
    json_object_update(whole, config);
    cr_assert(json_dump_file(whole, beside(job, "json"), JSON_INDENT(2)) == 0);
    job_argument(job, build_path("coordinator/coordinator"));
    return job_argument(job_argument(job, "--config"), beside(job, "json"));
}

struct job *job_new(const char *name, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const char *text = with_double_quotes(format, arguments);
    va_end(arguments);
    return job_from_json(name, kept_json(parse(text, strlen(text))));
}

struct job *job_argument(struct job *job, const char *argument) {
    INVARIANT(job->argument_count + 1 < (int)COUNT_OF(job->arguments));
    job->arguments[job->argument_count++] = argument;
    return job;
}

struct job *job_set(struct job *job, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *rest = with_double_quotes(format, arguments);
    va_end(arguments);
    for (const char *word; (word = strsep(&rest, " "));)
        if (*word)
            job_argument(job_argument(job, "--set"), word);
    return job;
}

// Runs a program in a process group of its own, which dies with a failed test. Its orphans become
// this process's children, so that they can be waited for.
static pid_t spawn(const struct job *job, const char *const *arguments, const char *output,
                   const char *errors) {
    const char *folder = scratch_path(""), *temporary = beside(job, "tmp");
    struct error error;
    assert_ok(folder_make(temporary, &error));
    int flags = O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC;
    int streams[] = {open(output, flags, 0600), open(errors, flags, 0600)};
    cr_assert(streams[0] >= 0 && streams[1] >= 0 && prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);
    pid_t pid = fork();
    if (pid == 0) {
        signal(SIGHUP, SIG_DFL); // the tests may be running under nohup
        if (setpgid(0, 0) == 0 && prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && chdir(folder) == 0 &&
            setenv("TMPDIR", temporary, 1) == 0 && dup2(streams[0], STDOUT_FILENO) >= 0 &&
            dup2(streams[1], STDERR_FILENO) >= 0)
            execv(arguments[0], (char *const *)arguments);
        perror(arguments[0]);
        _exit(127);
    }
    cr_assert(pid > 0);
    setpgid(pid, pid); // whichever of the two runs first
    close(streams[0]);
    close(streams[1]);
    return pid;
}

struct job *job_start(struct job *job) {
    job->status = -1;
    *job->board = '\0';
    job->started = clock_now();
    job->pid = spawn(job, job->arguments, beside(job, "out"), beside(job, "err"));
    return job;
}

// Other jobs use /dev/shm too. This one's is what its coordinator maps.
static void find_board(struct job *job) {
    char line[1024];
    snprintf(line, sizeof line, "/proc/%d/maps", job->pid);
    FILE *maps = fopen(line, "re");
    while (maps && fgets(line, sizeof line, maps)) {
        const char *path = strstr(line, "/dev/shm/");
        if (path && !strstr(path, "(deleted)"))
            snprintf(job->board, sizeof job->board, "%.*s", (int)strcspn(path, "\n"), path);
    }
    if (maps)
        fclose(maps);
}

bool job_ended(struct job *job) {
    int status;
    if (job->status < 0 && !*job->board)
        find_board(job);
    if (job->status < 0 && waitpid(job->pid, &status, WNOHANG) == job->pid)
        job->status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    if (job->status < 0 && clock_now() > job->started + DEADLINE_SECONDS) {
        const char *state = kept(json_dumps(job_inspect(job), 0));
        kill(-job->pid, SIGKILL);
        cr_assert_fail("%s hangs:\n%s%s", job->name, job_stderr(job), state);
    }
    return job->status >= 0;
}

static bool group_is_empty(pid_t group) {
    while (waitpid(-group, NULL, WNOHANG) > 0)
        continue;
    return kill(-group, 0) != 0;
}

static size_t count_matches(const char *pattern) {
    glob_t found;
    size_t count = glob(pattern, 0, NULL, &found) == 0 ? found.gl_pathc : 0;
    globfree(&found);
    return count;
}

int job_wait(struct job *job) {
    while (!job_ended(job))
        usleep(2000);
    await(group_is_empty(job->pid));
    cr_assert(!*job->board || !path_exists(job->board), "%s left %s behind", job->name, job->board);
    cr_assert(count_matches(formatted("/dev/shm/baton-%d-*", job->pid)) == 0);
    cr_assert(count_matches(beside(job, "tmp/*")) == 0, "%s left files in TMPDIR", job->name);
    return job->status;
}

struct job *job_run(struct job *job) {
    int status = job_wait(job_start(job));
    cr_assert(status == 0, "%s ended with %d:\n%s", job->name, status, job_stderr(job));
    return job;
}

void job_fails(struct job *job, int status, const char *text) {
    int actual = job_wait(job_start(job));
    cr_assert(actual == status && strstr(job_stderr(job), text),
              "%s should end with %d and \"%s\", but ended with %d:\n%s", job->name, status, text,
              actual, job_stderr(job));
}

const char *job_stdout(const struct job *job) {
    return file_text(beside(job, "out"));
}

const char *job_stderr(const struct job *job) {
    return file_text(beside(job, "err"));
}

const char *job_plan(const struct job *job) {
    struct job planned = *job;
    return job_stdout(job_run(job_argument(&planned, "--plan")));
}

double number_after(const char *text, const char *label) {
    const char *found = strstr(text, label);
    cr_assert(found, "no \"%s\" in:\n%s", label, text);
    return strtod(found + strlen(label), NULL);
}

const char *job_path(const struct job *job, const char *relative) {
    return scratch_path(formatted("%s/%s", job->name, relative));
}

json_t *job_lines(const struct job *job, const char *kind) {
    json_t *lines = kept_json(json_array());
    const char *line = file_text(job_path(job, formatted("%s.jsonl", kind)));
    for (const char *end; (end = strchr(line, '\n')); line = end + 1)
        json_array_append_new(lines, parse(line, (size_t)(end - line)));
    return lines;
}

json_t *job_line(const struct job *job, const char *kind, int index) {
    json_t *lines = job_lines(job, kind);
    json_t *line = json_array_get(lines, index + (index < 0 ? json_array_size(lines) : 0));
    cr_assert(line, "%s/%s.jsonl has no line %d", job->name, kind, index);
    return line;
}

static size_t count_lines(const char *path) {
    struct buffer contents = read_if_there(path);
    size_t count = 0;
    for (size_t i = 0; i < contents.bytes; i++)
        count += contents.data[i] == '\n';
    buffer_free(&contents);
    return count;
}

void job_await_step(struct job *job, size_t step) {
    const char *path = job_path(job, "metrics.jsonl");
    await(job_ended(job) || count_lines(path) >= step);
    cr_assert(count_lines(path) >= step, "%s ended before step %zu:\n%s", job->name, step,
              job_stderr(job));
}

json_t *job_inspect(const struct job *job) {
    const char *arguments[] = {build_path("tools/inspect"), job->name, "--json", NULL};
    const char *output = beside(job, "inspect.out"), *errors = beside(job, "inspect.err");
    pid_t pid = spawn(job, arguments, output, errors);
    int status = -1;
    await(waitpid(pid, &status, WNOHANG) == pid);
    cr_assert(status == 0, "inspect failed: %s%s", file_text(errors), job_stderr(job));
    const char *text = file_text(output);
    return kept_json(parse(text, strlen(text)));
}

pid_t job_process(const struct job *job, const char *name) {
    const json_t *processes = json_object_get(job_inspect(job), "processes"), *process;
    size_t i;
    json_array_foreach(processes, i, process) {
        if (strcmp(text_at(process, "name"), name) == 0)
            return (pid_t)number_at(process, "pid");
    }
    return 0;
}

void job_signal(const struct job *job, const char *name, int signal_number) {
    pid_t pid = job_process(job, name);
    cr_assert(pid > 0 && getpgid(pid) == job->pid, "%s has no process %s", job->name, name);
    cr_assert(kill(pid, signal_number) == 0);
}
