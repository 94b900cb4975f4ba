// data.prompt_template: Jinja over a row's columns, which makes its prompt.
#pragma once

#include "coordinator/text/jinja/template.h"

// Sets `*template` to NULL if `source` is. The caller frees it with jinja_free.
bool prompt_template_parse(const char *source, struct jinja_template **template,
                           struct error *error);

// Sets the column "prompt" of `row`, unless `template` is NULL.
bool prompt_template_apply(const struct jinja_template *template, json_t *row, struct error *error);
