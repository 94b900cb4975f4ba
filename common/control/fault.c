// Springs the faults that a test has armed.
#include "common/control/fault.h"

#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "common/base/file.h"

bool fault_point(pid_t victim, const char *name_format, ...) {
    const char *folder = getenv("BATON_FAULTS");
    if (!folder || victim <= 0)
        return true;
    char name[128];
    va_list arguments;
    va_start(arguments, name_format);
    vsnprintf(name, sizeof name, name_format, arguments);
    va_end(arguments);

    char *path = path_join(folder, name);
    struct buffer contents = {0};
    bool sprung = file_read(path, 16, &contents, &(struct error){0}) && unlink(path) == 0;
    int signal_number = sprung ? atoi(contents.data) : 0;
    buffer_free(&contents);
    free(path);
    if (signal_number)
        kill(victim, signal_number);
    errno = ENOSPC;
    return !sprung || signal_number;
}
