// Flattens a line into named numbers.
#include "coordinator/output/line.h"

#include <string.h>

#include "common/base/memory.h"

bool line_is_of_set(const json_t *line, const char *set) {
    return set && line_set(line) ? strcmp(set, line_set(line)) == 0 : set == line_set(line);
}

void line_visit(json_t *line, const char *prefix,
                void (*visit)(void *context, const char *name, double value), void *context) {
    struct buffer name = {0};
    const char *key;
    json_t *value;
    json_object_foreach(line, key, value) {
        name.bytes = 0;
        buffer_append(&name, prefix, strlen(prefix));
        if (line_set(line))
            buffer_printf(&name, "%s/", line_set(line));
        buffer_append(&name, key, strlen(key));
        if (json_is_object(value)) {
            buffer_append(&name, "/", 1);
            line_visit(value, name.data, visit, context);
        } else if (json_is_number(value) && value != json_object_get(line, "step")) {
            visit(context, name.data, json_number_value(value));
        }
    }
    buffer_free(&name);
}

struct tagging {
    void (*visit)(void *context, const char *name, double value);
    void *context;
};

static void visit_tag(void *context, const char *name, double value) {
    const struct tagging *tagging = context;
    char *tag = text_format("%s%s", strchr(name, '/') ? "" : "train/", name);
    tagging->visit(tagging->context, tag, value);
    free(tag);
}

void line_visit_tags(json_t *line, const char *prefix,
                     void (*visit)(void *context, const char *name, double value), void *context) {
    line_visit(line, prefix, visit_tag, &(struct tagging){visit, context});
}
