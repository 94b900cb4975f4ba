// Child processes: spawning, watching and reaping.
#include "coordinator/engine/supervisor.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <math.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/file.h"

void supervisor_init(struct supervisor *supervisor, const struct rendezvous *rendezvous,
                     struct board *board, const char *log_folder, double timeout_seconds,
                     int32_t first_incarnation) {
    *supervisor = (struct supervisor){
        rendezvous,  board, log_folder, timeout_seconds, NEW(struct child, board->worker_count),
        clock_now(), 0};
    for (int32_t i = 0; i < board->worker_count; i++) {
        supervisor->children[i].id = worker_numbered(i);
        supervisor->children[i].id.incarnation = first_incarnation;
    }
}

// Installed programs lie side by side; in a build tree each has a folder of its own.
static char *find_program(const char *name) {
    char self[PATH_MAX] = "";
    INVARIANT(readlink("/proc/self/exe", self, sizeof self - 1) > 0);
    const char *folder = dirname(self);
    char *built = text_format("%s/../%s/%s", folder, name, name);
    if (path_exists(built))
        return built;
    free(built);
    return path_join(folder, name);
}

static char *log_path(const struct supervisor *supervisor, struct process_id id) {
    return text_format("%s/%s.log", supervisor->log_folder, process_name(id.role, id.rank).text);
}

bool supervisor_start(struct supervisor *supervisor, struct child *child, struct error *error) {
    struct process_id id = child->id;
    char *program = find_program(role_name(id.role)), *log = log_path(supervisor, id);
    char *arguments[] = {program,
                         text_format("--job=%s", supervisor->rendezvous->folder),
                         text_format("--rank=%d", id.rank),
                         text_format("--incarnation=%d", id.incarnation),
                         text_format("--parent=%d", getpid()),
                         NULL};
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, log, O_WRONLY | O_CREAT | O_APPEND,
                                     0666);
    posix_spawn_file_actions_adddup2(&files, STDOUT_FILENO, STDERR_FILENO);
    // It starts with every signal blocked, until it has chosen which to ignore.
    posix_spawnattr_t attributes;
    sigset_t all;
    sigfillset(&all);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &all);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);

    *child = (struct child){.id = id};
    errno = posix_spawn(&child->pid, program, &files, &attributes, arguments, environ);
    bool ok = errno == 0 || error_system(error, "cannot start %s", program);
    supervisor->board->workers[worker_number(id.role, id.rank)].process =
        (struct board_process){.pid = child->pid, .restarts = id.incarnation};

    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    for (char **argument = arguments; *argument; argument++)
        free(*argument);
    free(log);
    return ok;
}

void supervisor_kill(struct child *child, const char *verdict) {
    if (!child->pid || child->verdict[0])
        return;
    snprintf(child->verdict, sizeof child->verdict, "%s", verdict);
    kill(child->pid, SIGKILL);
}

void supervisor_check(struct supervisor *supervisor) {
    // Time in which the coordinator itself was stopped or busy counts against no one.
    double now = clock_now(), elapsed = fmin(now - supervisor->checked, 0.5);
    supervisor->checked = now;
    supervisor->stalled_seconds += elapsed;
    struct child *busy = NULL;
    char verdict[sizeof busy->verdict];

    for (int32_t i = 0; i < supervisor->board->worker_count; i++) {
        struct child *child = &supervisor->children[i];
        const struct board_slot *slot = &supervisor->board->workers[i].slot;
        uint64_t beats = slot->beats, progress = slot->progress;
        if (!child->pid)
            continue;
        child->silent_seconds = beats == child->beats ? child->silent_seconds + elapsed : 0;
        if (progress != child->progress)
            supervisor->stalled_seconds = 0;
        child->beats = beats;
        child->progress = progress;
        if (!busy && slot->activity[0])
            busy = child;
        if (child->silent_seconds > supervisor->timeout_seconds) {
            snprintf(verdict, sizeof verdict, "was silent for %g seconds (cluster.timeout_seconds)",
                     supervisor->timeout_seconds);
            supervisor_kill(child, verdict);
        }
    }
    if (busy && supervisor->stalled_seconds <= 2 * supervisor->timeout_seconds)
        return;
    if (busy) {
        snprintf(verdict, sizeof verdict,
                 "was still waiting after the job had stalled for %g seconds",
                 2 * supervisor->timeout_seconds);
        supervisor_kill(busy, verdict);
    }
    supervisor->stalled_seconds = 0;
}

static void explain(const struct supervisor *supervisor, const struct child *child, int status,
                    struct error *cause) {
    struct process_id id = child->id;
    struct process_name name = process_name(id.role, id.rank);
    const struct error *failure =
        &supervisor->board->workers[worker_number(id.role, id.rank)].slot.failure;
    if (child->verdict[0]) {
        error_set(cause, "%s %s", name.text, child->verdict);
    } else if (WIFSIGNALED(status)) {
        error_set(cause, "%s died of signal %d (%s)", name.text, WTERMSIG(status),
                  strsignal(WTERMSIG(status)));
    } else if (failure->message[0]) {
        *cause = *failure;
        error_context(cause, "%s", name.text);
    } else {
        error_set(cause, "%s exited with status %d", name.text, WEXITSTATUS(status));
    }
    if (!cause->hint[0]) {
        char *log = log_path(supervisor, id);
        error_hint(cause, "its log is %s", log);
        free(log);
    }
}

struct child *supervisor_reap(struct supervisor *supervisor, struct error *cause) {
    for (int32_t i = 0; i < supervisor->board->worker_count; i++) {
        struct child *child = &supervisor->children[i];
        int status;
        if (!child->pid || waitpid(child->pid, &status, WNOHANG) != child->pid)
            continue;
        explain(supervisor, child, status, cause);
        child->gave_up = WIFEXITED(status);
        supervisor->board->workers[i].process.pid = child->pid = 0;
        child->id.incarnation++;
        return child;
    }
    return NULL;
}

void supervisor_close(struct supervisor *supervisor, double seconds) {
    double deadline = clock_now() + seconds;
    int32_t count = supervisor->children ? supervisor->board->worker_count : 0;
    for (bool running = true; running;) {
        running = false;
        for (int32_t i = 0; i < count; i++) {
            struct child *child = &supervisor->children[i];
            if (clock_now() >= deadline)
                supervisor_kill(child, "was stopped with the job");
            if (child->pid && waitpid(child->pid, NULL, WNOHANG) != 0)
                child->pid = 0;
            running |= child->pid != 0;
        }
        if (running)
            usleep(1000);
    }
    free(supervisor->children);
    supervisor->children = NULL;
}
