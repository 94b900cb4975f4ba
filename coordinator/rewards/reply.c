// Turns rewards' answers into numbers, or into errors that quote them.
#include "coordinator/rewards/reply.h"

#include <math.h>

#include "common/base/text.h"
#include "coordinator/data/source.h"

json_t *reply_parse(const struct buffer *text) {
    struct buffer list = {0};
    buffer_append(&list, "[", 1);
    buffer_append(&list, text->data, text->bytes);
    buffer_append(&list, "]", 1);
    struct error ignored;
    json_t *parsed = source_parse(list.data, list.bytes, &ignored);
    json_t *value = json_array_size(parsed) == 1 ? json_incref(json_array_get(parsed, 0)) : NULL;
    json_decref(parsed);
    buffer_free(&list);
    return value;
}

const json_t *reply_unwrap(const json_t *json) {
    while (json_array_size(json) == 1)
        json = json_array_get(json, 0);
    return json;
}

bool reply_number(const json_t *json, double *value) {
    *value = json_is_null(json) ? NAN : json_is_true(json) ? 1 : json_number_value(json);
    return json_is_number(json) || json_is_boolean(json) || json_is_null(json);
}

bool reply_read_reward(const struct buffer *line, double *value, json_t **extras) {
    *extras = NULL;
    char *end;
    *value = strtod(line->data, &end); // takes "nan", "inf" and ".5", as programs print them
    if (end > line->data && end + strspn(end, " \t\r") == line->data + line->bytes)
        return true;
    json_t *reply = reply_parse(line);
    bool ok = reply_number(json_is_object(reply) ? json_object_get(reply, "reward") : reply, value);
    if (ok && json_object_del(reply, "reward") == 0)
        *extras = json_incref(reply);
    json_decref(reply);
    return ok;
}

bool reply_quote(const char *what, const struct buffer *text, struct error *error) {
    char start[300];
    size_t bytes = text->bytes < sizeof start ? text->bytes : sizeof start;
    while (bytes > 0 && bytes < text->bytes && text_continues(text->data[bytes]))
        bytes--;
    for (size_t i = 0; i < bytes; i++)
        start[i] = (unsigned char)text->data[i] < ' ' ? ' ' : text->data[i];
    return error_set(error, "%s: %.*s%s", what, (int)bytes, start,
                     bytes == 0            ? "(nothing)"
                     : bytes < text->bytes ? "..."
                                           : "");
}
