// Starts, questions and ends a reward's child process.
#include "coordinator/rewards/child.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "coordinator/rewards/reply.h"
#include "coordinator/rewards/scorer.h"

enum { PIPE_INPUT, PIPE_OUTPUT, PIPE_ERRORS, PIPE_LIFELINE, PIPE_COUNT };
enum { LAST_WORDS_BYTES = 600, PIPE_BYTES = 1 << 16, TICK_MILLISECONDS = 100 };

// For each pipe: the end that the child gets, and under what number. The lifeline's is one that
// shell scripts leave alone.
static const struct {
    int end, number;
} child_ends[PIPE_COUNT] = {{0, STDIN_FILENO}, {1, STDOUT_FILENO}, {1, STDERR_FILENO}, {0, 200}};

// Returns an errno value.
static int spawn(pid_t *pid, const char *const *arguments, const char *directory,
                 int pipes[PIPE_COUNT][2]) {
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    for (int i = 0; i < PIPE_COUNT; i++)
        posix_spawn_file_actions_adddup2(&actions, pipes[i][child_ends[i].end],
                                         child_ends[i].number);
    if (directory)
        posix_spawn_file_actions_addchdir_np(&actions, directory);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    sigset_t none, all;
    sigemptyset(&none);
    sigfillset(&all);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setsigdefault(&attributes, &all);
    posix_spawnattr_setflags(&attributes,
                             POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
    int result =
        posix_spawnp(pid, arguments[0], &actions, &attributes, (char *const *)arguments, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    return result;
}

// Nothing is ever written to the lifeline. When its writing end closes, as it does however this
// process dies, the kernel signals the reading end's owner: here SIGKILL, to the child's whole
// group. PR_SET_PDEATHSIG would miss the programs that the child has started.
static void arm_lifeline(int reading_end, pid_t group) {
    fcntl(reading_end, F_SETOWN, -group);
    fcntl(reading_end, F_SETSIG, SIGKILL);
    fcntl(reading_end, F_SETFL, O_ASYNC);
}

bool child_start(struct child *child, const char *const *arguments, const char *directory, int stop,
                 struct error *error) {
    *child = (struct child){.stop = stop};
    int *ours[PIPE_COUNT] = {&child->input, &child->output, &child->errors, &child->lifeline};
    int pipes[PIPE_COUNT][2], made = 0;
    while (made < PIPE_COUNT && pipe2(pipes[made], O_CLOEXEC) == 0)
        made++;
    pid_t pid = 0;
    int result = made < PIPE_COUNT ? errno : spawn(&pid, arguments, directory, pipes);
    bool ok = made == PIPE_COUNT && result == 0;
    if (ok) {
        child->pid = pid;
        arm_lifeline(pipes[PIPE_LIFELINE][0], pid);
    }
    for (int i = 0; i < made; i++) {
        close(pipes[i][child_ends[i].end]);
        *ours[i] = pipes[i][!child_ends[i].end];
        if (ok)
            fcntl(*ours[i], F_SETFL, O_NONBLOCK);
        else
            close(*ours[i]);
    }
    if (ok)
        return true;
    errno = result;
    error_system(error, "cannot run %s in %s", arguments[0], directory ? directory : ".");
    return error_hint(error, "name an executable on the PATH, or by a path; no shell reads it");
}

static void close_pipe(int *descriptor) {
    if (*descriptor >= 0)
        close(*descriptor);
    *descriptor = -1;
}

// Appends what is there now, and returns how many bytes that was.
static size_t take(int *descriptor, struct buffer *buffer) {
    char block[PIPE_BYTES];
    ssize_t bytes = *descriptor < 0 ? -1 : read(*descriptor, block, sizeof block);
    if (bytes == 0)
        close_pipe(descriptor);
    buffer_append(buffer, block, bytes > 0 ? bytes : 0);
    return bytes > 0 ? bytes : 0;
}

static void pass_on_errors(struct child *child) {
    struct buffer *words = &child->last_words;
    size_t bytes = take(&child->errors, words);
    fwrite(words->data + words->bytes - bytes, 1, bytes, stderr);
    if (words->bytes > LAST_WORDS_BYTES) {
        memmove(words->data, words->data + words->bytes - LAST_WORDS_BYTES, LAST_WORDS_BYTES + 1);
        words->bytes = LAST_WORDS_BYTES;
    }
}

// Leaves it unreaped, so that its number still names its group.
static bool has_ended(const struct child *child, siginfo_t *end) {
    *end = (siginfo_t){0};
    return waitid(P_PID, child->pid, end, WEXITED | WNOHANG | WNOWAIT) != 0 || end->si_pid != 0;
}

static bool explain_end(struct child *child, const siginfo_t *end, struct error *error) {
    pass_on_errors(child);
    struct buffer *words = &child->last_words;
    while (words->bytes && isspace((unsigned char)words->data[words->bytes - 1]))
        words->data[--words->bytes] = '\0';
    const char *lead = words->bytes ? "; it last wrote: " : "";
    if (end->si_code == CLD_EXITED)
        return error_set(error, "the process exited with status %d%s%s", end->si_status, lead,
                         words->data);
    return error_set(error, "the process was killed by signal %d (%s)%s%s", end->si_status,
                     strsignal(end->si_status), lead, words->data);
}

// A line too many would shift every later reward to the wrong sample.
static bool check_silent(char *text, size_t bytes, struct error *error) {
    if (strspn(text, " \t\r\n") >= bytes)
        return true;
    reply_quote("it wrote more than one line for a sample",
                &(struct buffer){.data = text, .bytes = bytes}, error);
    return error_hint(error, "print anything but the reward to standard error");
}

static bool exchange(struct child *child, const char *request, size_t bytes, double seconds,
                     struct error *error) {
    double deadline = clock_now() + seconds;
    struct buffer *line = &child->line;
    for (size_t sent = 0;;) {
        struct pollfd waits[] = {{child->stop, POLLIN, 0},
                                 {sent < bytes ? child->input : -1, POLLOUT, 0},
                                 {child->output, POLLIN, 0},
                                 {child->errors, POLLIN, 0}};
        poll(waits, COUNT_OF(waits), TICK_MILLISECONDS);
        if (waits[0].revents)
            return error_set(error, "it was stopped");
        if (waits[1].revents) {
            ssize_t written = write(child->input, request + sent, bytes - sent);
            sent = written >= 0 ? sent + written : errno == EAGAIN ? sent : bytes;
        }
        siginfo_t end;
        bool ended = has_ended(child, &end); // before reading, so that a last answer is not lost
        size_t fresh = take(&child->output, line);
        pass_on_errors(child);
        char *newline = memchr(line->data + line->bytes - fresh, '\n', fresh);
        if (newline) {
            size_t rest = line->data + line->bytes - newline - 1;
            *newline = '\0';
            line->bytes = newline - line->data;
            return check_silent(newline + 1, rest, error);
        }
        if (ended && fresh == 0)
            return explain_end(child, &end, error);
        if (line->bytes > REPLY_MAX_BYTES)
            return error_set(error, "its answer is longer than %d MiB", REPLY_MAX_BYTES >> 20);
        if (clock_now() > deadline) {
            error_set(error, "no answer within %g seconds", seconds);
            return error_hint(error, "raise the reward's timeout_seconds if it is only slow; a "
                                     "command must flush its output after each line");
        }
    }
}

bool child_ask(struct child *child, const json_t *request, double seconds, struct error *error) {
    child->line.bytes = 0;
    take(&child->output, &child->line);
    if (!check_silent(child->line.data, child->line.bytes, error))
        return false;
    child->line.bytes = 0;
    char *json = json_dumps(request, JSON_COMPACT | JSON_ENSURE_ASCII | JSON_ENCODE_ANY);
    INVARIANT(json);
    size_t bytes = strlen(json);
    json[bytes++] = '\n';
    child->busy = !exchange(child, json, bytes, seconds, error);
    free(json);
    return !child->busy;
}

void child_end(struct child *child) {
    if (child->pid == 0)
        return;
    close_pipe(&child->input);
    siginfo_t end;
    for (double deadline = clock_now() + 2;
         !child->busy && !has_ended(child, &end) && clock_now() < deadline;) {
        poll(&(struct pollfd){child->errors, POLLIN, 0}, 1, 10);
        pass_on_errors(child);
    }
    kill(-child->pid, SIGKILL);
    waitpid(child->pid, NULL, 0);
    pass_on_errors(child);
    close_pipe(&child->output);
    close_pipe(&child->errors);
    close_pipe(&child->lifeline);
    buffer_free(&child->line);
    buffer_free(&child->last_words);
}
