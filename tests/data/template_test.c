// data.prompt_template.
#include "tests/data/trial.h"

// The template goes in a file, so that it needs no escaping.
static const char *with_template(const char *source, const char *more) {
    return formatted("'prompt_template': '%s'%s", scratch_file("prompt.jinja", source), more);
}

Test(template, makes_the_prompt_of_every_task) {
    const char *asks = "Q: {{ question | upper }} {{ meta.tags | join('+') }}\r\nA:\r\n";
    const char *row = "{'question': 'a {{ b }}', 'meta': {'tags': [1, 2]}, 'prompt': 'old',"
                      " 'completion': ' c', 'chosen': ' d', 'rejected': ' e'}";
    assert_shows("Q: A {{ B }} 1+2\nA:", "grpo", row, with_template(asks, ""));
    assert_shows("Q: A {{ B }} 1+2\nA:[ c<|end|>]", "sft", row, with_template(asks, ""));
    assert_shows("Q: A {{ B }} 1+2\nA:[ d<|end|>] / Q: A {{ B }} 1+2\nA:[ e<|end|>]", "dpo", row,
                 with_template(asks, ""));
    assert_shows("<user>\nold!<|end|>\n<assistant>\n", "grpo", row,
                 with_template("{{ prompt }}!", ", 'chat': true"), WITH_TEMPLATE);
}

Test(template, reads_tables_and_renamed_columns) {
    assert_shows("a, b:[c<|end|>]", "sft", "Word problem,topic,solution\r\na,b,c\r\n",
                 with_template("{{ row['Word problem'] }}, {{ kind }}:",
                               ", 'columns': {'kind': 'topic', 'completion': 'solution'}"),
                 .file = "rows.csv");
    assert_shows("a?", "grpo", "question;level\na;1\n", with_template("{{ question }}?", ""),
                 .file = "rows.csv");
}

Test(template, a_missing_column_is_named_with_its_row) {
    const char *rows = "{'q': 'a', 'hint': 'b', 'm': {'n': 1}}\n"
                       "{'q': 'c', 'hint': null, 'm': {'n': null}}\n";
    const char *uses[] = {"{{ hint }}",      "{{ hint | trim }}",
                          "{{ q ~ hint }}",  "{{ row.hint }}",
                          "{{ hint if q }}", "{% for x in hint %}{{ x }}{% endfor %}"};
    for (size_t i = 0; i < COUNT_OF(uses); i++)
        assert_trial_refused("rows.jsonl, line 2: data.prompt_template: line 1: hint is undefined",
                             "grpo", rows, with_template(uses[i], ""));
    assert_trial_refused("line 2: data.prompt_template: line 1: the value to print is null", "grpo",
                         rows, with_template("{{ m.n }}", ""));
    const char *guarded[] = {"{{ q }}{{ hint | default }}", "{{ q }}{{ hint or '' }}",
                             "{{ q }}{% if hint %}{{ hint }}{% endif %}",
                             "{{ q }}{{ hint if hint is defined }}"};
    for (size_t i = 0; i < COUNT_OF(guarded); i++)
        assert_shows("ab\nc", "grpo", rows, with_template(guarded[i], ""));
}

Test(template, is_never_passed_over) {
    assert_trial_refused("needs \"prompt\" with \"completion\" or \"chosen\", and has", "sft",
                         "{'instruction': 'a', 'output': 'b', 'text': 'c'}",
                         with_template("{{ instruction }}:", ""));
    assert_shows("a:", "grpo", "{'q': 'a', 'prompt_ids': [5]}", with_template("{{ q }}:", ""));
    assert_trial_refused("prints no column", "grpo", "{'q': 'a'}", with_template("Q: {q}", ""));
    assert_trial_refused("data.prompt_template: line 2: ", "grpo", "{'q': 'a'}",
                         with_template("Q:\n{{ q ", ""));
}
