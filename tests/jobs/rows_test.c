// Awkward rows are found at the start, and mean the same in every shape.
#include <math.h>

#include "common/base/file.h"
#include "tests/jobs/oracle.h"

Test(rows, a_pair_that_truncation_makes_identical_is_reported_and_harmless) {
    scratch_file("twins.jsonl", formatted("{\"prompt\": \"A:\", \"chosen\": \"%040d\","
                                          " \"rejected\": \"%040d\"}\n"
                                          "{\"prompt\": \"B:\", \"chosen\": \"1\","
                                          " \"rejected\": \"2\"}\n",
                                          1, 2));
    struct job *job = job_run(job_set(oracle_job("reward-opt", "reward"),
                                      "data.train=twins.jsonl data.max_tokens=16 "
                                      "data.too_long=truncate training.batch_size=1"));
    cr_assert(strstr(job_stderr(job), "identical"), "%s", job_stderr(job));
    cr_assert_float_eq(number_at(job_line(job, "metrics", 0), "loss"), log(2), ROUNDING);
    cr_assert_leq(number_at(job_line(job, "metrics", 0), "grad_norm"), ROUNDING);
}

#define TURN(role, content) "{\"role\": \"" role "\", \"content\": \"" content "\"}"
#define QUESTION TURN("user", "Which?")
#define YES TURN("assistant", "1")
#define NO TURN("assistant", "22")

// The template adds only the end token, so all four shapes are the same tokens.
Test(rows, the_prompt_of_a_pair_appears_once_in_every_shape) {
    static const char *const shapes[] = {
        "{\"prompt\": \"Which?\", \"chosen\": \"1\", \"rejected\": \"22\"}",
        "{\"chosen\": \"Which?1\", \"rejected\": \"Which?22\"}",
        "{\"prompt\": [" QUESTION "], \"chosen\": [" YES "], \"rejected\": [" NO "]}",
        "{\"prompt\": \"Which?\", \"chosen\": [" QUESTION ", " YES "],"
        " \"rejected\": [" QUESTION ", " NO "]}",
    };
    model_copy("models/gpt2-reward", "chatty");
    scratch_file("chatty/chat_template.jinja",
                 "{% for turn in messages %}{{ turn.content }}"
                 "{% if turn.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}");
    double losses[COUNT_OF(shapes)];
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        struct job *job = oracle_job("reward-gpt2", formatted("shape%zu", i));
        scratch_file("pair.jsonl", shapes[i]);
        job_run(job_set(job, "model.path=chatty data.train=pair.jsonl data.chat=false "
                             "training.batch_size=1"));
        losses[i] = number_at(job_line(job, "metrics", 0), "loss");
        cr_assert_float_eq(losses[i], losses[0], 1e-6, "%s", shapes[i]);
    }
}

Test(rows, a_conversation_is_trained_on_its_assistant_turns_alone) {
    model_copy("models/gpt2", "chatty");
    scratch_file("chatty/chat_template.jinja",
                 "{% for turn in messages %}{{ turn.role }}:{{ turn.content }}"
                 "{% if turn.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
                 "{% if add_generation_prompt %}assistant:{% endif %}");
    scratch_file("chat.jsonl", "{\"messages\": [" QUESTION ", " YES ", " QUESTION ", " NO "]}\n");
    struct job *sft = oracle_job("sft-gpt2", "sft");
    job_run(job_set(sft, "model.path=chatty data.train=chat.jsonl"));

    json_t *special = json_load_file(scratch_path("chatty/tokenizer_config.json"), 0, NULL);
    const char *ask = "user:Which?assistant:", *end = text_at(kept_json(special), "eos_token");
    scratch_file("turns.jsonl", formatted("{\"prompt\": \"%s\", \"completion\": \"1%s\"}\n"
                                          "{\"prompt\": \"%s1%s%s\", \"completion\": \"22%s\"}\n",
                                          ask, end, ask, end, ask, end));
    struct job *score =
        job_run(job_set(oracle_job("score-gpt2", "score"), "data.train=turns.jsonl"));
    double sum = 0;
    for (int turn = 0; turn < 2; turn++) {
        const json_t *logprobs = json_object_get(job_line(score, "samples", turn), "logprobs");
        cr_assert_eq(json_array_size(logprobs), 2U + turn);
        for (size_t i = 0; i < json_array_size(logprobs); i++)
            sum += json_number_value(json_array_get(logprobs, i));
    }
    cr_assert_float_eq(number_at(job_line(sft, "metrics", 0), "loss"), -sum / 5, 1e-5);
    cr_assert_str_eq(file_text(job_path(sft, "final/chat_template.jinja")),
                     file_text(scratch_path("chatty/chat_template.jinja")));
}

// The template puts a new line after each turn, which is not trained.
Test(rows, score_gives_the_tokens_of_a_chat_completion_and_no_others) {
    model_copy("models/gpt2", "chatty");
    scratch_file("chatty/chat_template.jinja",
                 "{% for turn in messages %}{{ turn.role }}:{{ turn.content + eos_token + '\\n' }}"
                 "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}");
    json_t *special = json_load_file(scratch_path("chatty/tokenizer_config.json"), 0, NULL);
    const char *end = text_at(kept_json(special), "eos_token");
    scratch_file("chat.jsonl", "{\"prompt\": [" QUESTION "], \"completion\": [" NO "]}\n");
    scratch_file(
        "raw.jsonl",
        formatted("{\"prompt\": \"user:Which?%s\\nassistant:\", \"completion\": \"22%s\"}\n", end,
                  end));
    struct job *chat = job_run(
        job_set(oracle_job("score-gpt2", "chat"), "model.path=chatty data.train=chat.jsonl"));
    struct job *raw = job_run(job_set(oracle_job("score-gpt2", "raw"), "data.train=raw.jsonl"));
    const char *const fields[] = {"prompt_ids", "completion_ids", "logprobs"};
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        cr_assert(json_equal(json_object_get(job_line(chat, "samples", 0), fields[i]),
                             json_object_get(job_line(raw, "samples", 0), fields[i])),
                  "%s", fields[i]);
    cr_assert_eq(json_array_size(json_object_get(job_line(chat, "samples", 0), "logprobs")), 3);
}

// Generates a token for each of 1,000 prompts. That on line 900 is too long, and ends in "7".
static struct job *job_with_a_late_long_prompt(const char *too_long) {
    struct buffer rows = {0};
    for (int line = 1; line <= 1000; line++)
        buffer_printf(&rows, "{\"prompt\": \"%0*d\"}\n", line == 900 ? 40 : 1, 7);
    scratch_file("late.jsonl", kept(rows.data));
    return job_new("late",
                   "{'task': 'generate', 'model': 'models/gpt2',"
                   " 'data': {'train': 'late.jsonl', 'max_prompt_tokens': 16, 'too_long': '%s'},"
                   " 'generation': {'max_new_tokens': 1}}",
                   too_long);
}

Test(rows, a_late_long_prompt_is_refused_before_any_work) {
    struct job *job = job_with_a_late_long_prompt("error");
    job_fails(job, 2, "line 900");
    cr_assert(!path_exists(job_path(job, "samples.jsonl")));
}

Test(rows, a_late_long_prompt_is_dropped_and_counted) {
    struct job *job = job_run(job_with_a_late_long_prompt("drop"));
    cr_assert_eq(json_array_size(job_lines(job, "samples")), 999);
    cr_assert_eq(number_at(job_line(job, "samples", 899), "row"), 900);
    cr_assert(strstr(job_stderr(job), "dropped"), "%s", job_stderr(job));
}

Test(rows, a_late_long_prompt_loses_its_start) {
    struct job *job = job_run(job_with_a_late_long_prompt("truncate"));
    const json_t *cut = json_object_get(job_line(job, "samples", 899), "prompt_ids");
    const json_t *seven = json_object_get(job_line(job, "samples", 0), "prompt_ids");
    cr_assert_eq(json_array_size(cut), 16);
    cr_assert(json_equal(json_array_get(cut, 15), json_array_get(seven, 0)));
}
