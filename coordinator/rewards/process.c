// Starts a user's process, exchanges lines with it, and ends it.
#include "coordinator/rewards/process.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/file.h"
#include "coordinator/rewards/scorer.h"

enum { PIPE_INPUT, PIPE_OUTPUT, PIPE_ERRORS, PIPE_LIFELINE, PIPE_COUNT };
enum { LAST_WORDS_BYTES = 600, PIPE_BYTES = 1 << 16, TICK_MILLISECONDS = 100 };

// For each pipe: the end that the child gets, and under what number. The lifeline's is one that
// shell scripts leave alone.
static const struct {
    int end, number;
} child_ends[PIPE_COUNT] = {{0, STDIN_FILENO}, {1, STDOUT_FILENO}, {1, STDERR_FILENO}, {0, 200}};

void process_raise_file_limit(int64_t more_files) {
    rlim_t needed = (rlim_t)more_files;
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || needed <= limit.rlim_cur / 4)
        return;
    rlim_t spare = limit.rlim_max - limit.rlim_cur;
    limit.rlim_cur += needed < spare ? needed : spare;
    setrlimit(RLIMIT_NOFILE, &limit);
}

static bool is_overridden(const char *variable, const char *const *variables) {
    for (; variables && *variables; variables++)
        if (strncmp(variable, *variables, strcspn(*variables, "=") + 1) == 0)
            return true;
    return false;
}

// The caller frees the list, and none of its items.
static const char **environment_with(const char *const *variables) {
    ARRAY(const char *) list = {0};
    for (char **variable = environ; *variable; variable++)
        if (!is_overridden(*variable, variables))
            ARRAY_PUSH(&list, *variable);
    for (; variables && *variables; variables++)
        ARRAY_PUSH(&list, *variables);
    ARRAY_PUSH(&list, NULL);
    return list.items;
}

// Returns an errno value.
static int spawn(pid_t *pid, const char *const *arguments, const char *const *variables,
                 const char *directory, int pipes[PIPE_COUNT][2]) {
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    for (int i = 0; i < PIPE_COUNT; i++)
        posix_spawn_file_actions_adddup2(&actions, pipes[i][child_ends[i].end],
                                         child_ends[i].number);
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
    const char **environment = environment_with(variables);
    int result = posix_spawnp(pid, arguments[0], &actions, &attributes, (char *const *)arguments,
                              (char *const *)environment);
    free(environment);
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

// `code` is an errno value.
static bool explain_start(const char *program, const char *directory, int code,
                          struct error *error) {
    char *path = program[0] == '/' ? text_copy(program) : path_join(directory, program);
    bool by_path = strchr(program, '/'), exists = by_path && path_exists(path);
    free(path);
    errno = code;
    error_system(error, "cannot run %s in %s", program, directory);
    if (code == EMFILE || code == ENFILE)
        return error_hint(error, "lower its concurrency, or raise the limit: ulimit -n");
    if (code == EAGAIN || code == ENOMEM)
        return error_hint(error, "lower its concurrency: each is a process");
    if (access(directory, X_OK) != 0)
        return error_hint(error, "that folder cannot be entered: check its directory");
    if (code == EACCES)
        return error_hint(error, "make it executable with chmod +x, or put its interpreter first");
    if (code == ENOEXEC)
        return error_hint(error, "start a script with a line such as #!/bin/sh");
    if (code == ENOENT && exists)
        return error_hint(error, "the file is there, but not the interpreter that its first line "
                                 "names; Windows line ends do that too");
    if (code == ENOENT && !by_path)
        return error_hint(error, "name an executable on the PATH, or by a path; no shell reads it");
    return false;
}

bool process_start(struct child_process *process, const char *const *arguments,
                   const char *const *variables, const char *directory, int stop,
                   struct error *error) {
    *process = (struct child_process){.stop = stop};
    int *ours[PIPE_COUNT] = {&process->input, &process->output, &process->errors,
                             &process->lifeline};
    int pipes[PIPE_COUNT][2], made = 0;
    while (made < PIPE_COUNT && pipe2(pipes[made], O_CLOEXEC) == 0)
        made++;
    pid_t pid = 0;
    int result = made < PIPE_COUNT ? errno : spawn(&pid, arguments, variables, directory, pipes);
    bool ok = made == PIPE_COUNT && result == 0;
    if (ok) {
        process->pid = pid;
        buffer_clear(&process->unread);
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
    return ok || explain_start(arguments[0], directory, result, error);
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

static void pass_on_errors(struct child_process *process) {
    struct buffer *words = &process->last_words;
    size_t bytes = take(&process->errors, words);
    fwrite(words->data + words->bytes - bytes, 1, bytes, stderr);
    if (words->bytes > LAST_WORDS_BYTES) {
        memmove(words->data, words->data + words->bytes - LAST_WORDS_BYTES, LAST_WORDS_BYTES + 1);
        words->bytes = LAST_WORDS_BYTES;
    }
}

// Leaves it unreaped, so that its number still names its group.
static bool has_ended(const struct child_process *process, siginfo_t *end) {
    *end = (siginfo_t){0};
    return waitid(P_PID, process->pid, end, WEXITED | WNOHANG | WNOWAIT) != 0 || end->si_pid != 0;
}

static bool explain_end(struct child_process *process, const siginfo_t *end, struct error *error) {
    pass_on_errors(process);
    process->has_succeeded = end->si_code == CLD_EXITED && end->si_status == 0;
    struct buffer *words = &process->last_words;
    while (words->bytes && isspace((unsigned char)words->data[words->bytes - 1]))
        words->data[--words->bytes] = '\0';
    const char *lead = words->bytes ? "; it last wrote: " : "";
    if (end->si_code == CLD_EXITED)
        return error_set(error, "the process exited with status %d%s%s", end->si_status, lead,
                         words->data);
    return error_set(error, "the process was killed by signal %d (%s)%s%s", end->si_status,
                     strsignal(end->si_status), lead, words->data);
}

void process_send(struct child_process *process, const json_t *request) {
    char *json = json_dumps(request, JSON_COMPACT | JSON_ENSURE_ASCII | JSON_ENCODE_ANY);
    INVARIANT(json);
    buffer_append(&process->unsent, json, strlen(json));
    buffer_push(&process->unsent, '\n');
    free(json);
    process->unanswered++;
}

void process_end_input(struct child_process *process) {
    process->is_input_complete = true;
}

// What a process that has closed its input would have got is dropped.
static void write_some(struct child_process *process) {
    struct buffer *unsent = &process->unsent;
    size_t rest = unsent->bytes - process->sent_bytes;
    ssize_t written = write(process->input, unsent->data + process->sent_bytes, rest);
    process->sent_bytes += written >= 0 ? (size_t)written : errno == EAGAIN ? 0 : rest;
    if (process->sent_bytes < unsent->bytes)
        return;
    process->sent_bytes = unsent->bytes = 0;
    if (process->is_input_complete)
        close_pipe(&process->input);
}

// Moves the first line out of `unread`, whose first `searched` bytes end none.
static bool take_line(struct child_process *process, size_t searched) {
    struct buffer *unread = &process->unread;
    char *end = memchr(unread->data + searched, '\n', unread->bytes - searched);
    if (!end)
        return false;
    buffer_clear(&process->line);
    buffer_append(&process->line, unread->data, end - unread->data);
    unread->bytes -= process->line.bytes + 1;
    memmove(unread->data, end + 1, unread->bytes + 1);
    process->unanswered--;
    return true;
}

enum process_event process_wait(struct child_process *process, int wake, double deadline,
                                struct error *error) {
    if (take_line(process, 0))
        return PROCESS_ANSWERED;
    for (;;) {
        struct pollfd waits[] = {{process->stop, POLLIN, 0},
                                 {wake, POLLIN, 0},
                                 {process->unsent.bytes ? process->input : -1, POLLOUT, 0},
                                 {process->output, POLLIN, 0},
                                 {process->errors, POLLIN, 0}};
        poll(waits, COUNT_OF(waits), deadline > 0 ? TICK_MILLISECONDS : 0);
        if (waits[0].revents) {
            error_set(error, "it was stopped");
            return PROCESS_FAILED;
        }
        if (waits[2].revents)
            write_some(process);
        siginfo_t end;
        bool ended = has_ended(process, &end); // before reading, so that a last answer is not lost
        size_t fresh = take(&process->output, &process->unread);
        pass_on_errors(process);
        if (take_line(process, process->unread.bytes - fresh))
            return PROCESS_ANSWERED;
        if (ended && fresh == 0) {
            explain_end(process, &end, error);
            return PROCESS_DIED;
        }
        if (process->unread.bytes > REPLY_MAX_BYTES) {
            error_set(error, "its answer is longer than %d MiB", REPLY_MAX_BYTES >> 20);
            return PROCESS_FAILED;
        }
        if (clock_now() > deadline)
            return PROCESS_LATE;
        if (waits[1].revents)
            return PROCESS_WOKEN;
    }
}

struct buffer *process_unread(struct child_process *process) {
    take(&process->output, &process->unread);
    return &process->unread;
}

void process_end(struct child_process *process) {
    if (process->pid == 0)
        return;
    close_pipe(&process->input);
    siginfo_t end;
    for (double deadline = clock_now() + 2;
         process->unanswered == 0 && !has_ended(process, &end) && clock_now() < deadline;) {
        poll(&(struct pollfd){process->errors, POLLIN, 0}, 1, 10);
        pass_on_errors(process);
    }
    process_kill(process);
}

void process_kill(struct child_process *process) {
    if (process->pid == 0)
        return;
    kill(-process->pid, SIGKILL);
    waitpid(process->pid, NULL, 0);
    pass_on_errors(process);
    close_pipe(&process->input);
    close_pipe(&process->output);
    close_pipe(&process->errors);
    close_pipe(&process->lifeline);
    buffer_free(&process->line);
    buffer_free(&process->last_words);
    buffer_free(&process->unsent);
    buffer_free(&process->unread);
    *process = (struct child_process){0};
}
