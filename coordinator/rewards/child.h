// A user's program that answers each line on its standard input with a line on its standard output.
//
// It leads a session of its own, out of reach of the terminal's signals. What it writes to standard
// error goes on to ours. The calling thread must block SIGPIPE.
#pragma once

#include <jansson.h>
#include <sys/types.h>

#include "common/base/memory.h"

struct child {
    pid_t pid; // 0 if it never started
    int input, output, errors, lifeline;
    int stop;
    bool busy;                // it owes an answer
    struct buffer line;       // the last answer, without its new line
    struct buffer last_words; // the end of its standard error
};

// `arguments` ends with NULL, and goes to no shell. Waits end early once `stop` is readable.
bool child_start(struct child *child, const char *const *arguments, const char *directory, int stop,
                 struct error *error);

// Sends `request` as one line of JSON, and waits for `child->line`.
bool child_ask(struct child *child, const json_t *request, double seconds, struct error *error);

// Ends its input, gives an idle child a moment to leave, then kills its whole process group.
void child_end(struct child *child);
