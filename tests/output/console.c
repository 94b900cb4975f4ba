// Starts a program on a pipe or a pseudo-terminal.
#include "tests/output/console.h"

#include <pty.h>
#include <sys/wait.h>

const char *console_run(enum console_kind kind, const char *const *arguments, int status) {
    const char *folder = scratch_path("");
    int ends[2], actual;
    cr_assert((kind == CONSOLE_PIPE ? pipe(ends) : openpty(ends, ends + 1, NULL, NULL, NULL)) == 0);
    pid_t pid = fork();
    if (pid == 0) {
        if (chdir(folder) == 0 && setenv("TERM", "xterm", 1) == 0 &&
            dup2(ends[1], STDOUT_FILENO) >= 0 && dup2(ends[1], STDERR_FILENO) >= 0)
            execv(arguments[0], (char *const *)arguments);
        _exit(127);
    }
    close(ends[1]);
    struct buffer text = {0};
    char block[4096];
    buffer_append(&text, "", 0);
    for (ssize_t bytes; (bytes = read(ends[0], block, sizeof block)) > 0;)
        buffer_append(&text, block, bytes);
    close(ends[0]);
    cr_assert(waitpid(pid, &actual, 0) == pid && WIFEXITED(actual) && WEXITSTATUS(actual) == status,
              "%s", text.data);
    return kept(text.data);
}
