// The one way to pass a failure up: a function that can fail takes a `struct error *` last, and
// returns false (or NULL) once it has filled it in.
#pragma once

#include <stdbool.h>

#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

enum { EXIT_BAD_INPUT = 2 }; // a fault found before any work began, with nothing overwritten

struct error {
    char message[1024]; // where, then the cause: "train.jsonl, line 9: the row has no prompt"
    char hint[512];     // what to do about it; may be empty
};

// All four return false, so that a caller can write `return error_set(...)`.
bool error_set(struct error *error, const char *format, ...) PRINTF_LIKE(2);
// As error_set, followed by the text of errno, with a hint if that has a usual remedy.
bool error_system(struct error *error, const char *format, ...) PRINTF_LIKE(2);
bool error_hint(struct error *error, const char *format, ...) PRINTF_LIKE(2);
// Puts "context: " before the message.
bool error_context(struct error *error, const char *format, ...) PRINTF_LIKE(2);

// Writes the "error:" and "hint:" lines to standard error.
void error_print(const struct error *error);

// Aborts on a broken invariant, in every build type. Never for anything that a user can cause.
#define INVARIANT(condition) \
    ((condition) ? (void)0 : invariant_broken(#condition, __FILE__, __LINE__))
__attribute__((noreturn)) void invariant_broken(const char *condition, const char *file, int line);
