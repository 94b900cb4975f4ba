// Each field that a common format gives a meaning reaches the model, or is named.
#include "tests/data/trial.h"

#define USER(text) "{'role': 'user', 'content': '" text "'}"
#define ASSISTANT(text) "{'role': 'assistant', 'content': '" text "'}"
#define ASKED(text) "<user>\n" text "<|end|>\n<assistant>\n"
#define SYSTEM(text) "<system>\n" text "<|end|>\n"
#define EXCHANGE "[" USER("Q") "," ASSISTANT("A") "]"
#define CHAT "'chat': true", WITH_TEMPLATE

#define EACH(body)                 \
    "{% for m in messages %}" body \
    "{% endfor %}{% if add_generation_prompt %}<assistant>\n{% endif %}"
#define TAGGED(content) "<{{ m.role }}>\n" content "<|end|>\n"

// Keeps only the last turn's reasoning.
static const char thinking[] =
    EACH(TAGGED("{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>"
                "{% endif %}{{ m.content }}"));
static const char calling[] =
    EACH(TAGGED("{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}"
                "{{ c.function.arguments | tojson }}{% endfor %}"));
static const char two_roles[] =
    EACH("{% if m.role in ['user', 'assistant'] %}" TAGGED("{{ m.content }}") "{% endif %}");

Test(field, messages_may_be_spelled_in_many_ways) {
    static const char *const rows[] = {
        "{'messages': '[{\\'role\\': \\'user\\', \\'content\\': \\'Q\\'}, "
        "{\\'role\\': \\'assistant\\', \\'content\\': \\'A\\'}]'}",
        "{'messages': [{'role': 'Human', 'content': [{'type': 'input_text', 'text': 'Q'}]},"
        " {'role': 'model', 'content': ['A'], 'tool_calls': []}]}",
        "{'messages': [" USER("Q") ", {'role': 'assistant', 'content': null, 'refusal': 'A'}]}",
        "{'messages': [" USER("Q") "], 'completion': 'A'}",
        "{'conversations': [{'from': 'human', 'value': 'Q'}],"
        " 'chosen': {'from': 'gpt', 'value': 'A'}}",
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        assert_shows(ASKED("Q") "[A<|end|>]\n", "sft", rows[i], CHAT);
        assert_warns(NULL, "sft", rows[i], CHAT);
    }
}

Test(field, an_answer_about_a_conversation_stays_text) {
    assert_shows(ASKED("Q") "[[{\"role\": \"user\"}]<|end|>]\n", "sft",
                 "{'prompt': 'Q', 'completion': '[{\\'role\\': \\'user\\'}]'}", CHAT);
}

Test(field, calls_may_be_spelled_in_many_ways) {
    static const char *const turns[] = {
        "{'role': 'assistant', 'content': null, 'tool_calls': [{'type': 'function', "
        "'function': {'name': 'f', 'arguments': '{\\'a\\':0.1}'}}]}",
        "{'role': 'assistant', 'tool_calls': [{'name': 'f', 'arguments': {'a': 0.1}}]}",
        "{'role': 'assistant', 'function_call': {'name': 'f', 'arguments': '{\\'a\\': 0.1}'}}",
        "{'from': 'function_call', 'value': '{\\'name\\': \\'f\\', \\'arguments\\': {\\'a\\': "
        "0.1}}'}",
    };
    for (size_t i = 0; i < COUNT_OF(turns); i++)
        assert_shows(ASKED("Q") "[f{\"a\": 0.1}<|end|>]\n<tool>\n{\"b\": true}<|end|>\n", "sft",
                     formatted("{'messages': [" USER("Q") ", %s, {'role': 'function', 'content': "
                                                          "{'b': true}}]}",
                               turns[i]),
                     .template = calling);
}

Test(field, a_pair_finds_its_prompt_in_any_format) {
    static const char *const prompts[] = {
        "'instruction': 'Q'",
        "'question': 'Q'",
        "'input': 'Q'",
        "'messages': [" USER("Q") "]",
        "'messages': [" USER("Q") "," ASSISTANT("yes") "]",
        "'conversations': [{'from': 'human', 'value': 'Q'}]",
    };
    const char *pair = ASKED("Q") "[yes<|end|>]\n / " ASKED("Q") "[no<|end|>]\n";
    for (size_t i = 0; i < COUNT_OF(prompts); i++)
        assert_shows(pair, "dpo", formatted("{%s, 'chosen': 'yes', 'rejected': 'no'}", prompts[i]),
                     CHAT);
#define SIDES(chosen, rejected, start) \
    "'" chosen "': [" start ASSISTANT("yes") "], '" rejected "': [" start ASSISTANT("no") "]}"
    assert_shows(pair, "dpo",
                 "{'input': {'messages': [" USER("Q") "]}, " SIDES("preferred_output",
                                                                   "non_preferred_output", ""),
                 CHAT);
    assert_shows(pair, "dpo",
                 "{'messages': " EXCHANGE ", " SIDES("chosen", "rejected", USER("Q") ","), CHAT);
    assert_shows("Why?[ yes<|end|>] / Why?[ no<|end|>]", "dpo",
                 "{'question': 'Why?', 'chosen': 'Why? yes', 'rejected': 'Why? no'}");
    assert_warns("the pair has no prompt", "dpo",
                 "{'query': 'Q', 'chosen': 'yes', 'rejected': 'no'}");
}

Test(field, a_row_may_have_a_system_message_and_a_history) {
    const char *row = "{'system': 'S', 'history': [['a', 'b']], 'instruction': 'Q', 'output': 'A'}";
    assert_shows(SYSTEM("S") ASKED("a") "[b<|end|>]\n" ASKED("Q") "[A<|end|>]\n", "sft", row,
                 "'chat': true, 'system': 'ours'", WITH_TEMPLATE);
    assert_shows(ASKED("a") "b<|end|>\n" ASKED("Q"), "grpo",
                 "{'history': [['a', 'b']], 'prompt': 'Q'}", CHAT);
    assert_shows(
        SYSTEM("S") ASKED("Q") "[A<|end|>]\n", "sft",
        "{'prompt': [{'role': 'system', 'content': 'S'}," USER("Q") "], 'chosen': " EXCHANGE "}",
        CHAT);
}

Test(field, a_turn_of_weight_zero_is_context) {
#define UNTRAINED(member) \
    "{'messages': [" USER("a") ", {'role': 'assistant', 'content': 'b', " member "}"
    static const char *const starts[] = {
        UNTRAINED("'weight': 0"), UNTRAINED("'training': false"), UNTRAINED("'weight': '0'"),
        UNTRAINED("'loss_mask': '0.0'"), UNTRAINED("'train': 'False'")};
    for (size_t i = 0; i < COUNT_OF(starts); i++)
        assert_shows(ASKED("a") "b<|end|>\n" ASKED("Q") "[A<|end|>]\n", "sft",
                     formatted("%s]}\n%s," USER("Q") "," ASSISTANT("A") "]}", starts[i], starts[i]),
                     CHAT);
}

Test(field, a_prompt_that_ends_within_a_turn_is_continued) {
#define BEGUN "{'prompt': [" USER("Q") "," ASSISTANT("It is") "]"
    assert_shows(ASKED("Q") "It is", "grpo", BEGUN "}", CHAT);
    assert_shows(ASKED("Q") "It is[ so<|end|>]\n", "sft", BEGUN ", 'completion': ' so'}", CHAT);
    assert_shows(ASKED("Q") "It is[ so<|end|>] / " ASKED("Q") "It is[ not<|end|>]", "reward",
                 BEGUN ", 'chosen': ' so', 'rejected': [" ASSISTANT(" not") "]}", CHAT);
    assert_shows(ASKED("Q") "[It is so<|end|>]\n", "sft",
                 BEGUN ", 'chosen': [" USER("Q") "," ASSISTANT("It is so") "]}", CHAT);
}

Test(field, rendered_text_has_one_start_token) {
    assert_shows("[<|end|>a<|end|>]", "sft", "{'text': '<|end|>a'}", .tokenizer = WITH_START);
    assert_shows("<|end|>Q", "grpo", "{'prompt': '<|end|>Q'}", .tokenizer = WITH_START);
    assert_warns("set data.chat to false", "grpo", "{'prompt': '<|end|>Q'}", CHAT);
}

#define THOUGHT(reasoning, text) \
    "{'role': 'assistant', 'reasoning': '" reasoning "', 'content': '" text "'}"
#define THOUGHTS                                                                      \
    "[" USER("a") "," THOUGHT("x", "b") "," USER("c") "," THOUGHT("y", "d") "," USER( \
        "e") "," THOUGHT("z", "f") "]"
#define FIRST_SAMPLE ASKED("a") "[<think>x</think>b<|end|>]\n"

Test(field, each_turn_is_trained_in_the_context_that_it_is_sampled_in) {
    struct error error;
    const struct job *job;
    struct trial trial = {"sft", "{'messages': " THOUGHTS "}", .template = thinking};
    assert_ok(job = trial_open(trial, &error));
    cr_assert_str_eq(
        shown(job, job->data.train), FIRST_SAMPLE
        " / " ASKED("a") "b<|end|>\n" ASKED("c") "[<think>y</think>d<|end|>]\n / " ASKED(
            "a") "b<|end|>\n" ASKED("c") "d<|end|>\n" ASKED("e") "[<think>z</think>f<|end|>]\n");
    const struct dataset_counts *counts = dataset_counts(job->data.train);
    cr_assert(counts->kept == 1 && counts->samples == 3 && counts->elaborate == 1);

    // The second sample is the first over the limit: it loses its start, and the third is lost.
    trial.settings = "'max_tokens': 50, 'too_long': 'truncate'";
    assert_ok(job = trial_open(trial, &error));
    counts = dataset_counts(job->data.train);
    cr_assert(counts->samples == 2 && counts->truncated == 1 && counts->longest_sample == 50);
    const char *text = shown(job, job->data.train);
    cr_assert(strstr(text, FIRST_SAMPLE) == text && strstr(text, "[<think>y</think>d<|end|>]"),
              "%s", text);
}

Test(field, a_pair_is_two_samples_whatever_its_template_drops) {
    struct trial trial = {
        "dpo", "{'chosen': " THOUGHTS ", 'rejected': [" USER("a") "," ASSISTANT("no") "]}",
        .template = thinking};
    trial_expect_warning("only sft trains each turn in a context of its own", trial);
    trial_expect_text(ASKED("a") "[b<|end|>]\n" ASKED("c") "[d<|end|>]\n" ASKED(
                          "e") "[<think>z</think>f<|end|>]\n / " ASKED("a") "[no<|end|>]\n",
                      trial);
}

Test(field, what_is_not_used_is_named) {
    static const char *const cases[][3] = {
        {"grpo", "{'prompt': 'Q', 'extra_info': {'tools_kwargs': {'calc': {}}}}",
         "line 1: \"extra_info.tools_kwargs\" is set, but the job runs no tools"},
        {"grpo",
         "{'prompt': 'Q', 'agent_name': 'a'}\n{'prompt': 'Q'}\n{'prompt': 'Q', 'agent_name': 'b'}",
         "data.train: 2 rows, the first at "},
        {"grpo", "{'prompt': 'Q', 'extra_info': '{\\'tools_kwargs\\': {\\'calc\\': {}}}'}",
         "\"extra_info.tools_kwargs\" is set"},
        {"grpo", "{'prompt': 'Q', 'agent_name': 'single_turn_agent'}", NULL},
        {"grpo", "{'prompt': 'Q', 'image': 'python:3.12', 'extra_info': {'tools_kwargs': {}}}",
         NULL},
        {"grpo", "{'prompt': 'Q', 'documents': [{'text': 'a'}]}",
         "leaves out the row's \"documents\""},
        {"grpo", "{'prompt': [{'role': 'user', 'name': 'Ann', 'content': 'Q'}]}",
         "the \"name\" of a message"},
        {"sft", "{'prompt': 'Q', 'completion': 'A', 'label': false}", "\"label\" is false"},
        {"sft", "{'prompt': 'Q', 'reasoning': 'R', 'completion': 'A'}", "\"reasoning\" is set"},
        {"sft", "{'instruction': 'Q', 'context': 'C', 'output': 'A'}", "\"context\" is set"},
        {"sft", "{'instruction': 'Q', 'input': 'I', 'output': 'A', 'text': 'T'}", NULL},
        {"sft", "{'text': 'T', 'images': ['a.png']}", "no images"},
        {"sft",
         "{'system': 'S', 'messages': [{'role': 'system', 'content': 'own'}," USER(
             "Q") "," ASSISTANT("A") "]}",
         "\"system\" is set"},
        {"sft", "{'messages': " THOUGHTS "}", "leaves out the reasoning"},
        {"sft",
         "{'messages': [" USER("Q") ", {'role': 'assistant', 'content': 'A', 'weight': 0.5}]}",
         "counts as 1"},
        {"reward", "{'prompt': 'Q', 'chosen': 'a', 'rejected': 'b', 'margin': 2}", "no margin"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_warns(cases[i][2], cases[i][0], cases[i][1], CHAT);
    assert_warns("leaves out the row's \"tools\"", "sft",
                 "{'messages': " EXCHANGE ", 'functions': [{'name': 'f'}]}", .template = two_roles);
    assert_warns("\"system\" is set", "sft", "{'system': 'S', 'prompt': 'Q', 'completion': 'A'}");
}

Test(field, what_would_change_the_meaning_is_refused) {
    static const char *const cases[][2] = {
        {"{'role': 'user', 'content': [{'type': 'image_url', 'image_url': {'url': 'a'}}]}",
         "part 1 of its content is of type \"image_url\", and Baton takes no images"},
        {"{'role': 'user', 'content': [{'type': 'input_audio'}]}", "no images, audio or video"},
        {"{'role': 'user', 'content': null}", "message 1 of \"messages\": its content is null"},
        {"{'role': 'assistant', 'content': 'a', 'train_detail': [{}]}", "\"train_detail\" is set"},
        {"{'role': 'narrator', 'content': 'a'}",
         "the text of message 1, whose role is \"narrator\""},
        {"{'role': 'tool', 'content': {'a': 1}}", "the text of message 1, whose role is \"tool\""},
        {"{'role': 'assistant', 'tool_calls': [{'name': 'f'}]}", "leaves out a tool call"},
        {"{'role': 'assistant', 'tool_calls': [{'id': 'f'}]}", "call 1 names no function"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_trial_refused(
            cases[i][1], "sft",
            formatted("{'messages': [%s," USER("Q") "," ASSISTANT("A") "]}", cases[i][0]),
            .template = two_roles);
    assert_trial_refused("\"images\" is set", "sft", "{'messages': " EXCHANGE ", 'images': ['a']}",
                         CHAT);
    assert_trial_refused("not the JSON of a list", "sft", "{'messages': '[{\\'role\\': '}", CHAT);
    assert_trial_refused("in Python's notation", "grpo", "{'prompt': '[{\\u0027role\\u0027: 1}]'}",
                         CHAT);
}

Test(field, a_structure_in_messages_is_never_trained_as_text) {
    static const char *const texts[] = {"[\\n {\\'role\\': ", "[]", "[\\'Q\\', \\'A\\']",
                                        "{\\'messages\\': []}", "[ {\\u0027role\\u0027: 1}]"};
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        assert_trial_refused("\"messages\"", "sft", formatted("{'messages': '%s'}", texts[i]),
                             CHAT);
    assert_warns(NULL, "sft", "{'messages': '[INST] Q [/INST] A'}", CHAT);
}

Test(field, a_lenient_job_goes_on_with_a_warning) {
    struct error error;
    struct job *job;
    struct trial trial = {"sft", "{'messages': " EXCHANGE "}", .template = two_roles};
    assert_ok(job = (struct job *)trial_open(trial, &error));
    cr_assert_eq(dataset_counts(job->data.train)->elaborate, 0);
    scratch_file("rows.jsonl", requoted("{'messages': [{'role': 'narrator', 'content': 'a'}," USER(
                                   "Q") "," ASSISTANT("A") "]}"));
    job->lenient = true;
    assert_ok(job_open_data(job, &error));
    cr_assert_str_eq(shown(job, job->data.train), ASKED("Q") "[A<|end|>]\n");
    cr_assert_eq(json_array_size(job->data.warnings), 1);
}

static struct dataset_counts counts_of(struct trial trial) {
    struct error error;
    const struct job *job;
    assert_ok(job = trial_open(trial, &error));
    return *dataset_counts(job->data.train);
}

Test(field, the_digest_of_the_rows_ignores_their_tokens) {
    struct dataset_counts raw = counts_of((struct trial){"grpo", "{'prompt': 'Q'}"});
    struct dataset_counts chat = counts_of((struct trial){"grpo", "{'prompt': 'Q'}", CHAT});
    struct dataset_counts other = counts_of((struct trial){"grpo", "{'prompt': 'R'}"});
    cr_assert(raw.digest != chat.digest && raw.rows_digest == chat.rows_digest);
    cr_assert_neq(raw.rows_digest, other.rows_digest);
}
