// inspect: shows a job's models, leases and processes, whether it is running, stuck or ended.
#include <stdio.h>
#include <string.h>

#include "common/control/status.h"

int main(int argc, char **argv) {
    struct error error;
    json_t *status =
        argc > 1 ? status_read(argv[strcmp(argv[1], "--json") ? 1 : argc - 1], &error) : NULL;
    if (!status)
        return EXIT_BAD_INPUT;
    json_dumpf(status, stdout, JSON_INDENT(2));
    json_decref(status);
    return EXIT_SUCCESS;
}
