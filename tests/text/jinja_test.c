// The template interpreter, against jinja2's stored results and at its limits.
#include "coordinator/text/jinja/template.h"
#include "tests/text/fixtures.h"

// Returns NULL on failure.
static const char *render(const char *source, json_t *variables, struct error *error) {
    struct jinja_template *template = jinja_parse(source, error);
    struct jinja_output output = {0};
    bool ok = template && jinja_render(template, variables, 1000000000, &output, error);
    const char *text = ok ? formatted("%s", output.text.data) : NULL;
    jinja_output_free(&output);
    jinja_free(template);
    return text;
}

Test(jinja, equals_jinja2) {
    json_t *stored = fixture_json("templates.json"), *row;
    size_t index;
    json_array_foreach(json_object_get(stored, "cases"), index, row) {
        struct error error;
        const char *source = json_string_value(json_array_get(row, 0));
        const char *expected = json_string_value(json_array_get(row, 1));
        const char *text = render(source, json_object_get(stored, "variables"), &error);
        cr_expect(text && expected ? strcmp(text, expected) == 0 : text == expected,
                  "%s\ngives %s\nand not %s", source, text ? text : error.message,
                  expected ? expected : "an error");
    }
    cr_expect_gt(index, 0);
    json_decref(stored);
}

Test(jinja, every_start_of_a_template_renders_or_names_a_line) {
    json_t *stored = fixture_json("templates.json"), *row;
    size_t index;
    json_array_foreach(json_object_get(stored, "cases"), index, row) {
        char *source = text_copy(json_string_value(json_array_get(row, 0)));
        for (size_t bytes = strlen(source); bytes-- > 0;) {
            struct error error;
            source[bytes] = '\0';
            if (!render(source, json_object_get(stored, "variables"), &error) &&
                !strstr(error.message, "UTF-8"))
                cr_expect(strncmp(error.message, "line ", 5) == 0, "%s: %s", source, error.message);
        }
        free(source);
    }
    json_decref(stored);
}

Test(jinja, writes_the_date) {
    struct error error;
    cr_expect_str_eq(render("{{ strftime_now('%b %Y') }}", NULL, &error), "Sep 2001");
}

Test(jinja, refuses_by_name) {
    static const char *const cases[][2] = {
        {"\n\n{% include 'a' %}", "line 3: the tag \"include\" is not supported"},
        {"{% call m() %}{% endcall %}", "the tag \"call\""},
        {"{% for a in b recursive %}{% endfor %}", "a recursive loop"},
        {"{# \n #}{{ 1 | wordwrap }}", "line 2: the filter \"wordwrap\" is not supported"},
        {"{{ 1 is escaped }}", "the test \"escaped\""},
        {"{{ 'a'.zfill(3) }}", "the string method \"zfill\""},
        {"{{ [].append(3) }}", "the method \"append\" of a list"},
        {"{{ lipsum() }}", "the function \"lipsum\""},
        {"{{ range(*a) }}", "unpacking arguments"},
        {"{{ '%s' % 1 }}", "formatting a string with %"},
        {"{{ {1: 2} }}", "a mapping's key from an integer"},
        {"{{ 2 ** 64 }}", "more than 64 bits"},
        {"{{ 'a' + {}.content }}", "content, which is undefined"},
        {"{{ raise_exception('roles must alternate') }}", "roles must alternate"},
    };
    struct error error;
    for (size_t index = 0; index < COUNT_OF(cases); index++)
        assert_refused(render(cases[index][0], NULL, &error), cases[index][1]);
}

#define GROWN(rounds, value, then)                                                      \
    "{% set n = namespace(a='a') %}{% for _ in range(" rounds ") %}{% set n.a = " value \
    " %}{% endfor %}" then

Test(jinja, stops_at_its_limits) {
    const char *const cases[][2] = {
        {repeated("a", JINJA_MAX_SOURCE_BYTES + 1), "the limit is"},
        {formatted("{{ %s }}", repeated("[", 9999)), "is never closed"},
        {formatted("{{ %s%s }}", repeated("[", 9999), repeated("]", 9999)), "nests more than"},
        {formatted("{{ %s1 }}", repeated("-", 9999)), "nests more than"},
        {repeated("{% if 1 %}", 9999), "nests more than"},
        {formatted("{{ 1%s }}", repeated("+1", 9999)), "levels deep"},
        {"{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "levels deep"},
        {"{% set r = range(9999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
         "steps"},
        {GROWN("99", "n.a ~ n.a", ""), "bytes"},
        {GROWN("50000", "[n.a]", "{{ n.a }}"), "nests more than"},
        {GROWN("50000", "[n.a]", "{{ n.a == [n.a] }}"), "nests more than"},
        {GROWN("1", "[n]", "{{ n.a }}"), "cannot write out a namespace"},
    };
    struct error error;
    for (size_t index = 0; index < COUNT_OF(cases); index++)
        assert_refused(render(cases[index][0], NULL, &error), cases[index][1]);
}
