// Compares heartbeats, and reads /proc.
#include "tools/inspection/process_state.h"

#include <stdio.h>
#include <string.h>

#include "common/base/file.h"
#include "common/base/number.h"
#include "tools/inspection/table.h"

static const char *condition_of(char state) {
    switch (state) {
    case 'R':
        return "computing";
    case 'D':
        return "blocked on a disk or driver";
    case 'T':
    case 't':
        return "suspended";
    case 'Z':
        return "dead";
    default:
        return "asleep";
    }
}

// What follows the label in /proc/PID/status.
static const char *field(const struct buffer *status, const char *label) {
    const char *start = status->data ? strstr(status->data, label) : NULL;
    return start ? start + strlen(label) : NULL;
}

static void add_kernel_status(json_t *process) {
    char *path = text_format("/proc/%lld/status", count_of(process, "pid"));
    struct buffer status = {0};
    file_read(path, MIB, &status, &(struct error){0});
    const char *state = field(&status, "\nState:\t"), *resident = field(&status, "\nVmRSS:");
    json_object_set_new(process, "condition", json_string(state ? condition_of(*state) : "dead"));
    if (resident)
        json_object_set_new(process, "resident_bytes",
                            json_integer(strtoll(resident, NULL, 10) * KIB));
    buffer_free(&status);
    free(path);
}

bool process_state_add(json_t *status, const json_t *earlier, double seconds) {
    bool all_beat = true;
    size_t i;
    json_t *process;
    if (!json_is_true(json_object_get(status, "running")))
        return true;
    json_array_foreach(json_object_get(status, "processes"), i, process) {
        if (!json_is_string(json_object_get(process, "host")))
            add_kernel_status(process);
        if (!json_object_get(process, "beats"))
            continue;
        const json_t *before = json_array_get(json_object_get(earlier, "processes"), i);
        bool known = before && count_of(before, "pid") == count_of(process, "pid");
        bool beat = known && count_of(before, "beats") != count_of(process, "beats");
        double silence = json_number_value(json_object_get(before, "silent_seconds")) + seconds;
        json_object_set_new(process, "silent_seconds", json_real(known && !beat ? silence : 0));
        all_beat &= beat;
    }
    return all_beat;
}
