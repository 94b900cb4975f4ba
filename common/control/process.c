// The names of processes and hosts.
#include "common/control/process.h"

#include <stdio.h>
#include <unistd.h>

struct host_name host_name(void) {
    struct host_name name = {""};
    gethostname(name.text, sizeof name.text - 1);
    return name;
}

const char *role_name(enum role role) {
    static const char *const names[ROLE_COUNT] = {"coordinator", "shardd", "gend", "traind"};
    return names[role];
}

struct process_name process_name(enum role role, int32_t rank) {
    struct process_name name;
    if (role == ROLE_COORDINATOR)
        snprintf(name.text, sizeof name.text, "%s", role_name(role));
    else
        snprintf(name.text, sizeof name.text, "%s.%d", role_name(role), rank);
    return name;
}
