// Fuzzes the parser of chat templates, and renders each template that it accepts.
#include "coordinator/text/jinja/template.h"

#include "tests/fuzz/fuzz.h"

// A conversation, and the names that the cases of tests/fixtures/text/templates.json use.
static json_t *new_variables(void) {
    return json_pack("{s[{ssss}{ssss}] sb s[{sssis[s]}{sssis[]}] s{s{sfs[bn{}]}} ss sn}",
                     "messages", "role", "user", "content", " Hi\n", "role", "assistant", "content",
                     "é", "add_generation_prompt", true, "people", "name", "bo", "age", 31, "pets",
                     "cat", "name", "Al", "age", 7, "pets", "schema", "items", "b", 1.5, "A", true,
                     "words", " naïve  café\n日本語", "nothing");
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    json_t *source = json_stringn((const char *)data, bytes); // templates arrive as UTF-8
    struct error error;
    struct jinja_template *template =
        source ? jinja_parse(json_string_value(source), &error) : NULL;
    if (template) {
        json_t *variables = new_variables();
        INVARIANT(variables);
        struct jinja_output output = {0};
        jinja_render(template, variables, 0, &output, &error);
        jinja_output_free(&output);
        json_decref(variables);
    }
    jinja_free(template);
    json_decref(source);
    return 0;
}
