// Renders a row's prompt strictly, so that a missing column is an error and never an empty string.
#include "coordinator/data/prompt_template.h"

#include <string.h>

#include "coordinator/data/columns.h"

bool prompt_template_parse(const char *source, struct jinja_template **template,
                           struct error *error) {
    *template = NULL;
    if (!source)
        return true;
    if (!strstr(source, "{{")) {
        error_set(error, "data.prompt_template prints no column");
        return error_hint(error, "a column goes in double braces: {{ question }}");
    }
    *template = jinja_parse(source, error);
    return *template || error_context(error, "data.prompt_template");
}

// The columns that are not null, each by its name and all as `row`, for names with spaces.
static json_t *variables_of(json_t *row) {
    json_t *columns = json_object(), *value;
    const char *name;
    json_object_foreach(row, name, value) {
        if (!json_is_null(value))
            json_object_set(columns, name, value);
    }
    json_t *variables = json_pack("{sO}", "row", columns);
    json_object_update_new(variables, columns);
    return variables;
}

bool prompt_template_apply(const struct jinja_template *template, json_t *row,
                           struct error *error) {
    if (!template)
        return true;
    json_t *variables = variables_of(row);
    struct jinja_output output = {0};
    // The time is fixed, as a row must give the same tokens when the job resumes.
    bool ok = jinja_render_strict(template, variables, 0, &output, error);
    if (ok) {
        json_object_set_new(row, "prompt", json_stringn(output.text.data, output.text.bytes));
    } else {
        struct buffer names = {0};
        columns_list(row, &names);
        error_context(error, "data.prompt_template");
        error_hint(error,
                   "for a column that may be absent write {{ NAME | default }}; the row has %s",
                   names.data);
        buffer_free(&names);
    }
    jinja_output_free(&output);
    json_decref(variables);
    return ok;
}
