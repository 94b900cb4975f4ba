// Each shape of row becomes the right tokens, with the right ones trained.
#include "tests/data/trial.h"

#define USER(text) "{'role': 'user', 'content': '" text "'}"
#define ASSISTANT(text) "{'role': 'assistant', 'content': '" text "'}"
#define ASKED(text) "<user>\n" text "<|end|>\n<assistant>\n"

#define HH_PROMPT "\\n\\nHuman: Hi\\n\\nAssistant: Yes?\\n\\nHuman: Name?\\n\\nAssistant:"
#define HH_ROW "{'chosen': '" HH_PROMPT " I am Al', 'rejected': '" HH_PROMPT " I am not'}"
#define HH_SHOWN "\n\nHuman: Hi\n\nAssistant: Yes?\n\nHuman: Name?\n\nAssistant:"

Test(shape, sft_takes_the_first_shape_that_fits) {
    assert_shows(
        "Q:[ a<|end|>]\nQ:[ c<|end|>]\n[all<|end|>]\ndo\n\nit\n\n[done<|end|>]\n[t<|end|>]", "sft",
        "{'prompt': 'Q:', 'completion': ' a', 'chosen': ' b', 'text': 'x'}\n"
        "{'prompt': 'Q:', 'chosen': ' c', 'rejected': ' d'}\n"
        "{'chosen': 'all', 'messages': null}\n"
        "{'instruction': 'do', 'input': 'it', 'output': 'done', 'text': 'x'}\n"
        "{'text': 't'}\n{'text': ''}");
}

Test(shape, only_assistant_turns_are_trained) {
    const char *turns = USER("a") "," ASSISTANT("b") "," USER("c");
    assert_shows(ASKED("a") "[b<|end|>]\n" ASKED("c") "[d<|end|>]\n", "sft",
                 formatted("{'messages': [%s," ASSISTANT("d") "]}", turns),
                 .tokenizer = WITH_TEMPLATE);
    assert_shows(ASKED("a") "b<|end|>\n" ASKED("c") "[d<|end|>]\n", "sft",
                 formatted("{'prompt': [%s], 'completion': 'd'}", turns),
                 .tokenizer = WITH_TEMPLATE);
    assert_trial_refused("line 1: the conversation has no turn of the assistant", "sft",
                         "{'messages': [" USER("a") "]}", .tokenizer = WITH_TEMPLATE);
}

Test(shape, raw_text_has_one_start_and_one_end_token) {
    assert_shows("<|end|>Q[ a<|end|>]\n<|end|>Q[<|end|>]\n<|end|>Q[ a<|end|>]", "sft",
                 "{'prompt': 'Q', 'completion': ' a'}{'prompt': 'Q', 'completion': ''}"
                 "{'prompt': 'Q', 'completion': ' a<|end|>'}",
                 .tokenizer = WITH_START);
    assert_shows("Q[ a]\n[text]", "score", "{'prompt': 'Q', 'completion': ' a'}{'text': 'text'}");
}

Test(shape, a_token_across_the_end_of_the_prompt_is_trained) {
    assert_shows("Q:[ the<|end|>]", "sft", "{'prompt': 'Q: ', 'completion': 'the'}");
}

// OpenRLHF issue 363.
Test(shape, the_prompt_appears_once_whatever_the_form_of_the_pair) {
    static const char *const forms[] = {
        "{'prompt': 'Q?', 'chosen': 'yes', 'rejected': 'no'}",
        "{'prompt': 'Q?', 'chosen': 'Q?yes', 'rejected': 'Q?no'}",
        "{'prompt': [" USER("Q?") "], 'chosen': [" ASSISTANT("yes") "], 'rejected': 'no'}",
#define BOTH                                                                                   \
    "'chosen': [" USER("Q?") "," ASSISTANT("yes") "], 'rejected': [" USER("Q?") "," ASSISTANT( \
        "no") "]}"
        "{" BOTH,
        "{'prompt': [" USER("Q?") "], " BOTH,
        "{'prompt': 'Q?', " BOTH,
        "{'prompt': 'Q? ', " BOTH,
    };
    for (size_t i = 0; i < COUNT_OF(forms); i++) {
        assert_shows(ASKED("Q?") "[yes<|end|>]\n / " ASKED("Q?") "[no<|end|>]\n", "dpo", forms[i],
                     "'chat': true", WITH_TEMPLATE);
        assert_shows(ASKED("Q?") "[yes<|end|>] / " ASKED("Q?") "[no<|end|>]", "reward", forms[i],
                     "'chat': true", WITH_TEMPLATE);
    }
    assert_shows("It is[ good<|end|>] / It is[ gone<|end|>]", "dpo",
                 "{'chosen': 'It is good', 'rejected': 'It is gone'}");
}

Test(shape, transcripts_serve_every_task) {
    assert_shows(HH_SHOWN "[ I am Al<|end|>]", "sft", HH_ROW);
    assert_shows(HH_SHOWN "[ I am Al<|end|>] / " HH_SHOWN "[ I am not<|end|>]", "reward", HH_ROW);
    assert_shows(HH_SHOWN, "grpo", HH_ROW);
    assert_shows(ASKED("Hi") "Yes?<|end|>\n" ASKED("Name?") "[I am Al<|end|>]\n", "sft", HH_ROW,
                 "'chat': true", WITH_TEMPLATE);
    assert_trial_refused("share no prompt", "grpo", "{'chosen': 'yes', 'rejected': 'no'}");
}

Test(shape, string_prompts_follow_data_chat) {
    const char *row = "{'prompt': 'Q'}";
    assert_shows("Q", "grpo", row, "'chat': false", WITH_TEMPLATE);
    assert_shows(ASKED("Q"), "grpo", row, "'chat': true", WITH_TEMPLATE);
    assert_trial_refused("the tokenizer has a chat template", "grpo", row, NULL, WITH_TEMPLATE);
    assert_trial_refused("template", "grpo", row, "'chat': true");
}

Test(shape, the_system_message_goes_to_rows_that_have_none) {
    assert_shows("<system>\nours<|end|>\n" ASKED("a") "\n<system>\nown<|end|>\n" ASKED("b"), "grpo",
                 "{'prompt': 'a'}{'prompt': [{'role': 'System', 'content': 'own'}," USER("b") "]}",
                 "'chat': true, 'system': 'ours'", WITH_TEMPLATE);
    assert_trial_refused("data.system is set", "grpo", "{'prompt': 'a'}", "'system': 'ours'");
}

Test(shape, a_row_gives_the_template_its_tools_and_variables) {
    assert_shows(
        "[2]!" ASKED("a") "\n[3]" ASKED("b") "\n" ASKED("c"), "grpo",
        "{'prompt': [" USER(
            "a") "], 'chat_template_kwargs': {'opening': '!'}, 'tools': [2]}"
                 "{'prompt': [" USER(
                     "b") "], 'tools': '[3]'}"
                          "{'prompt': [" USER(
                              "c") "], 'tools': '', 'chat_template_kwargs': {'opening': null}}",
        NULL, WITH_TEMPLATE);
    assert_trial_refused("\"tools\" must be a list", "grpo",
                         "{'prompt': [" USER("a") "], 'tools': 'hammer'}", NULL, WITH_TEMPLATE);
}

Test(shape, share_gpt_conversations_are_messages) {
    struct error error;
    const struct job *job;
    struct trial trial = {"sft",
                          "{'messages': [" USER("Q") ", {'role': 'assistant', 'content': 'A'}]}",
                          .tokenizer = WITH_TEMPLATE};
    assert_ok(job = trial_open(trial, &error));
    assert_shows(
        shown(job, job->data.train), "sft",
        "{'conversations': [{'from': 'human', 'value': 'Q'}, {'from': 'gpt', 'value': 'A'}]}", NULL,
        WITH_TEMPLATE);
}

Test(shape, prompt_ids_are_checked) {
    struct error error;
    const struct job *job;
    assert_ok(job = trial_open((struct trial){"grpo", "{'prompt_ids': [268, 0.0, 7]}"}, &error));
    struct example example;
    assert_ok(dataset_example(job->data.train, 0, &example, &error));
    cr_assert_eq(example.samples[0].tokens.count, 3);
    cr_assert_arr_eq(example.samples[0].tokens.items, ((int32_t[]){268, 0, 7}), 12);
    example_free(&example);
    assert_trial_refused("token id 269 is outside", "grpo", "{'prompt_ids': [269]}");
    assert_trial_refused("item 2 of \"prompt_ids\"", "grpo", "{'prompt_ids': [1, -1]}");
    assert_trial_refused("must be a list", "grpo", "{'prompt_ids': []}");
}

Test(shape, columns_are_renamed_and_kept) {
    struct error error;
    const struct job *job;
    struct trial trial = {"grpo", "{'q': ['Q'], 'x': {'y': 123456789012345678901234567890}}",
                          "'columns': {'prompt': 'q.0', 'answer': 'x.y'}"};
    assert_ok(job = trial_open(trial, &error));
    struct example_text text;
    assert_ok(dataset_text(job->data.train, 0, &text, &error));
    cr_assert_str_eq(json_string_value(text.prompt), "Q");
    cr_assert_str_eq(json_string_value(json_object_get(text.columns, "answer")),
                     "123456789012345678901234567890");
    cr_assert_eq(json_object_size(text.columns), 4);
    example_text_free(&text);
    trial.rows = "{'q': ['Q']}";
    assert_refused(trial_open(trial, &error),
                   "needs \"x.y\" for data.columns.answer, and has \"q\"");
}

Test(shape, wrong_rows_say_what_is_wrong) {
    assert_trial_refused("line 2: the row needs \"chosen\" with \"rejected\", and has \"chosen\"",
                         "dpo", "{'chosen': 'a', 'rejected': 'b'}\n{'chosen': 'a'}");
    assert_trial_refused("the prompt is empty", "grpo", "{'prompt': ''}");
    assert_trial_refused("must be a string or a list", "grpo", "{'prompt': {}}");
    assert_trial_refused("item 1 of \"messages\" is not a message", "sft",
                         "{'messages': [{'speaker': 'human', 'text': 'a'}]}");
}

static const char *reward_sample(const struct job *job, const json_t *prompt, int32_t max_tokens) {
    struct error error;
    struct sample sample;
    struct buffer text = {0};
    assert_ok(dataset_reward_sample(job->tokenizer, prompt, "yes", 3, max_tokens, &sample, &error));
    show_sample(job->tokenizer, &sample, &text);
    const char *result = formatted("%s", text.data);
    buffer_free(&text);
    sample_free(&sample);
    return result;
}

Test(shape, a_reward_model_sees_rows_as_it_was_trained_on_them) {
    struct error error;
    const struct job *job;
    json_t *messages = json_loads(requoted("[" USER("Q?") "]"), 0, NULL), *raw = json_string("Q?");
    struct trial trial = {"sft", "{'text': 'a'}", NULL, WITH_TEMPLATE};
    assert_ok(job = trial_open(trial, &error));
    cr_assert_str_eq(reward_sample(job, messages, 99), ASKED("Q?") "[yes<|end|>]");
    cr_assert_str_eq(reward_sample(job, raw, 99), "Q?[yes<|end|>]");
    cr_assert_str_eq(reward_sample(job, raw, 3), "?[y<|end|>]");
    trial.tokenizer = WITH_START;
    assert_ok(job = trial_open(trial, &error));
    cr_assert_str_eq(reward_sample(job, messages, 99), "<|end|>Q?\n\n[yes<|end|>]");
    json_decref(messages);
    json_decref(raw);
}
