// Finds a worker's program, runs it, and waits for its end.
#include "common/control/spawner.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/file.h"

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

char *spawn_log_path(const char *log_folder, struct process_id id) {
    return text_format("%s/%s.log", log_folder, process_name(id.role, id.rank).text);
}

pid_t spawn_worker(const struct rendezvous *rendezvous, struct process_id id,
                   const char *log_folder, struct error *error) {
    char *program = find_program(role_name(id.role)), *log = spawn_log_path(log_folder, id);
    char *arguments[] = {program,
                         text_format("--job=%s", rendezvous->folder),
                         text_format("--rank=%d", id.rank),
                         text_format("--incarnation=%d", id.incarnation),
                         text_format("--parent=%d", getpid()),
                         NULL};
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    if (log_folder[0])
        posix_spawn_file_actions_addopen(&files, STDERR_FILENO, log, O_WRONLY | O_CREAT | O_APPEND,
                                         0666);
    posix_spawn_file_actions_adddup2(&files, STDERR_FILENO, STDOUT_FILENO);
    // It starts with every signal blocked, until it has chosen which to ignore.
    posix_spawnattr_t attributes;
    sigset_t all;
    sigfillset(&all);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &all);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);

    pid_t pid = 0;
    errno = posix_spawn(&pid, program, &files, &attributes, arguments, environ);
    if (errno)
        error_system(error, "cannot start %s%s%s", program, log_folder[0] ? " with the log " : "",
                     log_folder[0] ? log : "");

    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    for (char **argument = arguments; *argument; argument++)
        free(*argument);
    free(log);
    return pid;
}

bool spawn_await(pid_t pid, double deadline) {
    while (waitpid(pid, NULL, WNOHANG) == 0) {
        if (clock_now() >= deadline)
            return false;
        usleep(1000);
    }
    return true;
}

void spawn_reap_killed(pid_t pid, struct process_id id, double deadline) {
    if (!spawn_await(pid, deadline))
        fprintf(stderr, "warning: %s (process %d) has not ended after SIGKILL, and is left\n",
                process_name(id.role, id.rank).text, pid);
}
