// Writes values as Python's str and json.dumps do.
#pragma once

#include "coordinator/text/jinja/value.h"

void format_plain(struct rendering *rendering, struct buffer *text, json_t *value);
json_t *format_string(struct rendering *rendering, json_t *value); // the same, as a value

struct format_style {
    bool json; // or else Python's repr
    bool ascii, sort_keys;
    const char *indent; // NULL for one line
    const char *comma, *colon;
};

void format_styled(struct rendering *rendering, struct buffer *text, json_t *value,
                   const struct format_style *style);
