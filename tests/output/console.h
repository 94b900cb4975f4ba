// Runs a program in the scratch folder, and gives all that it printed.
#pragma once

#include "tests/jobs/job.h"

enum console_kind { CONSOLE_PIPE, CONSOLE_TERMINAL };

// `arguments` ends with NULL. The program must exit with `status`.
const char *console_run(enum console_kind kind, const char *const *arguments, int status);

#define assert_has(text, part)                                                \
    do {                                                                      \
        const char *whole_ = (text), *part_ = (part);                         \
        cr_assert(strstr(whole_, part_), "no \"%s\" in:\n%s", part_, whole_); \
    } while (0)
