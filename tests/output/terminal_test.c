// What real jobs print, to a file and to a terminal.
#include "common/base/file.h"
#include "tests/output/console.h"

static struct job *sft_job(void) {
    scratch_file("rows.jsonl",
                 formatted("{\"text\": \"a relay\"}\n{\"text\": \"\"}\n{\"text\": \"%0400d\"}\n"
                           "{\"text\": \"the baton\"}\n",
                           0));
    return job_new("sft",
                   "{'task': 'sft', 'model': 'models/llama', 'training': {'steps': 5},"
                   " 'data': {'train': 'rows.jsonl', 'max_tokens': 32, 'too_long': 'drop'}}");
}

Test(terminal, a_file_gets_the_summary_plain_lines_and_directions) {
    struct job *job = job_run(job_set(sft_job(), "log.every=2"));
    const char *text = job_stderr(job);
    assert_has(text, "sft, 5 steps of 32 rows");
    assert_has(text, "models/llama (llama, ");
    assert_has(text, "2 rows kept");
    assert_has(text, "1 dropped as too long, 1 left out as empty");
    assert_has(text, "1 CPU rank, fp32");
    assert_has(
        text, formatted("\nstep 4/5  loss %.4g  ", number_at(job_line(job, "metrics", 3), "loss")));
    assert_has(text, " left  | ");
    assert_has(text, "\nstep 5/5");
    assert_has(text,
               formatted("AutoModelForCausalLM.from_pretrained(\"%s\")", job_path(job, "final")));
    cr_assert(!strstr(text, "step 3/5") && !strstr(text, "warning") && !strpbrk(text, "\033\r"),
              "%s", text);
}

Test(terminal, timing_tensorboard_and_the_report_can_be_turned_off) {
    struct job *job =
        job_run(job_set(sft_job(), "log.timing=false log.tensorboard=false log.report=false"));
    cr_assert(!strchr(job_stderr(job), '%') && !strstr(job_stderr(job), "report.html"));
    cr_assert(!path_exists(job_path(job, "tensorboard")));
    cr_assert(!path_exists(job_path(job, "report.html")));
}

Test(terminal, a_terminal_gets_a_bar_and_none_of_the_users_control_codes) {
    struct job *job = job_new("rl", "{'task': 'grpo', 'model': 'models/llama',"
                                    " 'data': {'train': 'data/prompts.jsonl', 'chat': false},"
                                    " 'rewards': [{'builtin': 'regex', 'pattern': '^never$',"
                                    "              'name': '\\u001b]0;title\\u0007'}],"
                                    " 'generation': {'max_new_tokens': 4},"
                                    " 'training': {'steps': 2, 'batch_size': 1}}");
    const char *text = console_run(CONSOLE_TERMINAL, job->arguments, 0);
    assert_has(text, "██████████░░░░░░░░░░ step 1/2  reward 0  ");
    cr_assert(!strstr(text, "  kl "), "the job has no reference");
    assert_has(text, "████████████████████ step 2/2");
    assert_has(text, "the step took ");
    assert_has(text, "warning: the reward \"\\x1b]0;title\\x07\" never varies");
    cr_assert(!strstr(text, "\033]") && !strchr(text, '\a'));
}

Test(terminal, an_error_quotes_control_codes) {
    struct job *job = job_set(sft_job(), "data.train=\033[2J.jsonl");
    job_fails(job, 2, "\\x1b[2J.jsonl");
    cr_assert(!strchr(job_stderr(job), '\033'));
}

// The reward's pause outlasts the time for which quick work shows nothing.
static void a_long_pass_shows_its_progress_and_no_loss(const char *task, int rows) {
    struct buffer text = {0};
    for (int row = 0; row < rows; row++)
        buffer_printf(&text, "{\"prompt\": \"a\", \"completion\": \"b\"}\n");
    scratch_file("rows.jsonl", kept(text.data));
    scratch_file("slow.sh", "read -r _; sleep 1; echo 1; while read -r _; do echo 1; done\n");
    struct job *job = job_run(
        job_new("job",
                "{'task': '%s', 'model': 'models/gpt2',"
                " 'data': {'train': 'rows.jsonl'},"
                " 'rewards': [{'command': ['sh', 'slow.sh']}]%s}",
                task, strcmp(task, "score") == 0 ? "" : ", 'generation': {'max_new_tokens': 1}"));
    assert_has(job_stderr(job), "working on data.train: ");
    assert_has(job_stderr(job), "finished data.train: ");
    cr_assert(!strstr(job_stderr(job), "  loss"));
    cr_assert_eq(json_array_size(job_lines(job, "samples")), rows);
}
TEST_WITH(a_long_pass_shows_its_progress_and_no_loss, score, "score", 300)
TEST_WITH(a_long_pass_shows_its_progress_and_no_loss, generate, "generate", 4100)
