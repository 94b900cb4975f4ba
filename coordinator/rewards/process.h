// A user's program that answers each line on its standard input with a line on its standard output.
//
// It leads a session of its own, out of reach of the terminal's signals. What it writes to standard
// error goes on to ours. The calling thread must block SIGPIPE.
#pragma once

#include <jansson.h>
#include <sys/types.h>

#include "common/base/memory.h"

// Four pipes, of which both ends are open while it starts.
enum { PROCESS_OPEN_FILES = 8 };

struct child_process {
    pid_t pid; // 0 when there is none
    int input, output, errors, lifeline;
    int stop;
    int unanswered; // lines that it has been sent, less those that it has written
    struct buffer unsent;
    size_t sent_bytes; // of `unsent`
    bool is_input_complete;
    struct buffer unread;
    struct buffer line;       // the last answer, without its new line
    struct buffer last_words; // the end of its standard error
    bool has_succeeded;       // after PROCESS_DIED: it has exited with status 0
};

// Leaves the rest of the job the room for open files that it had, as far as the hard limit allows.
// If that is too little, starting a process says so.
void process_raise_file_limit(int64_t more_files);

// `arguments` ends with NULL, and goes to no shell. So does `variables`, unless it is NULL: its
// "NAME=VALUE"s override our environment. Waits fail once `stop` is readable, which may be -1.
bool process_start(struct child_process *process, const char *const *arguments,
                   const char *const *variables, const char *directory, int stop,
                   struct error *error);

// Queues `request` as one line of JSON, which process_wait writes.
void process_send(struct child_process *process, const json_t *request);

// Closes its input once all that is queued has been written.
void process_end_input(struct child_process *process);

enum process_event {
    PROCESS_ANSWERED, // in `line`
    PROCESS_WOKEN,    // `wake` is readable
    PROCESS_LATE,     // `deadline`, by clock_now, has passed
    PROCESS_DIED,     // this and the next fill in `error`
    PROCESS_FAILED,
};

// `wake` may be -1. With a `deadline` of 0 it does what can be done at once, and never blocks.
enum process_event process_wait(struct child_process *process, int wake, double deadline,
                                struct error *error);

// What it has written by now beyond the answers that were taken. The caller may clear it.
struct buffer *process_unread(struct child_process *process);

// Ends its input, gives an idle process a moment to leave, then kills its whole process group.
void process_end(struct child_process *process);
// The same with no such moment.
void process_kill(struct child_process *process);
