// `coordinator --preview`.
#include "common/base/file.h"
#include "tests/config/mock_hub.h"
#include "tests/output/console.h"

#define PREVIEW(kind, status, ...)                                                              \
    console_run(kind,                                                                           \
                (const char *[]){build_path("coordinator/coordinator"), "--config", "run.yaml", \
                                 __VA_ARGS__, NULL},                                            \
                status)

// The model's tokens are nearly all single bytes. No GPU, reward or output folder is looked for.
static void write_job(const char *task, const char *rows, const char *more) {
    link_fixtures();
    scratch_file("rows.jsonl", rows);
    scratch_file("run.yaml", formatted("task: %s\nmodel: models/gpt2\noutput_dir: out\n"
                                       "device: cuda\ndata: {train: rows.jsonl}\n%s",
                                       task, more));
}

Test(preview, marks_the_trained_tokens_of_the_first_rows) {
    write_job("sft",
              "{\"prompt\": \"1\\n\", \"completion\": \"2\\n3\", \"context\": \"x\"}\n"
              "{\"text\": \"\"}\n{\"text\": \"456\"}\n{\"text\": \"é7\"}\n{\"text\": \"89\"}\n",
              "");
    const char *text = PREVIEW(CONSOLE_PIPE, 0, "--preview");
    assert_has(text, "data       4 rows kept (17 tokens), 1 left out as empty\n"
                     "\nrow 0: 6 tokens, 4 ⟦trained⟧\n│ 1\n│ ⟦2\n│ 3<|end|>⟧\n"
                     "\nrow 2: 4 tokens, 3 ⟦trained⟧\n│ 4⟦56<|end|>⟧\n"
                     "\nrow 3: 4 tokens, 3 ⟦trained⟧\n│ ⟦é7<|end|>⟧\n"
                     "warning: data.train: ");
    assert_has(text, "line 1: \"context\" is set");
    cr_assert_not(path_exists(scratch_path("out")));

    cr_assert_not(strstr(PREVIEW(CONSOLE_PIPE, 0, "--preview", "1"), "row 2"));
    assert_has(PREVIEW(CONSOLE_PIPE, 0, "--preview=99"), "row 4");
    assert_has(PREVIEW(CONSOLE_PIPE, 0, "--preview", "--set", "data.limit=1"), "1 row kept");
    assert_has(PREVIEW(CONSOLE_TERMINAL, 0, "--preview"), "4\033[32m⟦56<|end|>⟧\033[m");
    assert_has(PREVIEW(CONSOLE_PIPE, 2, "--preview", "0"), "--preview takes a number of rows");
    assert_has(PREVIEW(CONSOLE_PIPE, 2, "--preview", "all"), "--preview takes a number of rows");
    assert_has(PREVIEW(CONSOLE_PIPE, 2, "--preview", "--plan"), "give one of");
}

Test(preview, a_rows_text_stays_text) {
    write_job("grpo", "{\"prompt\": \"\\u001b[2J\\r\\u009b⟦a⟧\\nrow 9\"}\n",
              "rewards: [{python: 'missing.py:f'}]\n");
    assert_has(PREVIEW(CONSOLE_PIPE, 0, "--preview"),
               " tokens\n│ \\x1b[2J\\x0d\\xc2\\x9b\\u27e6a\\u27e7\n│ row 9\n");
}

Test(preview, shows_each_job_of_a_pipeline) {
    write_job("dpo", "{\"prompt\": \"1\", \"chosen\": \"2\", \"rejected\": \"3\"}\n",
              "pipeline:\n- {name: a}\n- {name: b, task: generate, model: '@a'}\n"
              "- {name: c, task: sft, data: {train: '@b/samples.jsonl'}}\n");
    const char *text = PREVIEW(CONSOLE_PIPE, 0, "--preview");
    assert_has(text, "row 0, chosen: 3 tokens, 2 ⟦trained⟧\n│ 1⟦2<|end|>⟧\n\n"
                     "row 0, rejected: 3 tokens, 2 ⟦trained⟧\n│ 1⟦3<|end|>⟧\n\njob        b\n");
    assert_has(text, "│ 1\n\njob        c\nnothing to show: an earlier job writes its rows\n");
}

Test(preview, downloads_no_weights) {
    write_job("sft", "{\"text\": \"12\"}\n", "");
    const struct mock_file files[] = {
        {"config.json", file_text(scratch_path("models/gpt2/config.json")), false},
        {"tokenizer.json", file_text(scratch_path("models/gpt2/tokenizer.json")), false},
        {"tokenizer_config.json", file_text(scratch_path("models/gpt2/tokenizer_config.json")),
         false},
        {"model.safetensors", "weights", true},
        {"adapter_model.safetensors", "weights", true},
        {0}};
    struct mock_hub hub = {.files = files};
    mock_hub_start(&hub);
    const char *text = PREVIEW(CONSOLE_PIPE, 0, "--preview", "--set", "model=owner/base", "--set",
                               "model.adapter=owner/adapter");
    mock_hub_stop(&hub);
    assert_has(text, "│ 1⟦2<|end|>⟧\n");
    cr_assert_eq(hub.large_bytes, 0);
}
