// Named evaluation sets, their samples, and checkpoints/best.
#include "tests/recovery/trial.h"

#define TWO_SETS "data.eval={'texts':'data/texts.jsonl','answers':{'path':'data/answers.jsonl'}}"

// It overfits its one row, so the held-out losses fall and then rise.
static struct job *overfitting_job(const char *name, int steps) {
    return job_set(quick_job(name, steps), "data.limit=1 eval.every=1 training.learning_rate=0.03 "
                                           "checkpoint.keep=1 " TWO_SETS);
}

static const char *best_name(const struct job *job) {
    char target[32] = "";
    return readlink(job_path(job, "checkpoints/best"), target, sizeof target - 1) < 0
               ? ""
               : formatted("%s", target);
}

// Up to `steps`, by the loss of the first or second set times `sign`.
static const char *expected_best(const struct job *job, int steps, int set, int sign) {
    int best = 1;
    for (int step = 1; step <= steps; step++)
        if (sign * number_at(job_line(job, "eval", 2 * step + set), "loss") <
            sign * number_at(job_line(job, "eval", 2 * best + set), "loss"))
            best = step;
    return formatted("step-%d", best);
}

Test(sets, each_has_the_lines_that_it_has_alone) {
    scratch_file("renamed.jsonl", "{\"q\": \"Hi:\", \"a\": \" track\"}\n");
    scratch_file("plain.jsonl", "{\"prompt\": \"Hi:\", \"completion\": \" track\"}\n");
    struct job *both = job_run(job_set(
        quick_job("both", 2), "data.eval={'texts':'data/texts.jsonl','gone':null,'own':{'path':"
                              "'renamed.jsonl','columns':{'prompt':'q','completion':'a'}}}"));
    const char *names[] = {"texts", "own"}, *files[] = {"data/texts.jsonl", "plain.jsonl"};
    cr_assert_eq(json_array_size(job_lines(both, "eval")), 4);
    for (int set = 0; set < 2; set++) {
        struct job *alone = job_run(job_set(quick_job(names[set], 2), "data.eval=%s", files[set]));
        for (int i = 0; i < 2; i++) {
            json_t *line = job_line(both, "eval", 2 * i + set);
            cr_assert_str_eq(text_at(line, "set"), names[set]);
            json_object_del(line, "set");
            cr_assert(json_equal(line, job_line(alone, "eval", i)));
        }
    }
    assert_said(both, "evaluation of own at step 2");
    struct job *again = job_from_json("again", json_load_file(job_path(both, "run.json"), 0, NULL));
    job_run(job_set(again, "output_dir=again"));
    cr_assert(json_equal(job_lines(again, "eval"), job_lines(both, "eval")));
}

Test(sets, mistakes_are_named) {
    static const char *const cases[][2] = {
        {"data.eval={'path':'data/texts.jsonl'}", "cannot have a set called \"path\""},
        {"data.eval={'a/b':'data/texts.jsonl'}", "cannot have a set called \"a/b\""},
        {"data.eval={'a':{'file':'data/texts.jsonl'}}", "unknown key data.eval.a.file"},
        {"data.eval={'a':[]}", "data.eval.a.path is empty"},
        {"data.eval={'a':'data/texts.jsonl','b':'gone.jsonl'}", "data.eval.b: "}};
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        job_fails(job_set(quick_job("job", 1), "%s", cases[i][0]), EXIT_BAD_INPUT, cases[i][1]);
    job_fails(job_set(overfitting_job("job", 1), "checkpoint.best_by=answers/los"), EXIT_FAILURE,
              "it has answers/rows, answers/loss");
}

Test(sets, the_best_is_by_the_first_set_or_by_the_key) {
    struct job *usual = job_run(overfitting_job("usual", 12));
    cr_assert_str_eq(best_name(usual), expected_best(usual, 12, 0, 1));
    assert_checkpoints(usual, formatted("%s step-12", best_name(usual)));
    struct job *worst =
        job_run(job_set(overfitting_job("worst", 12),
                        "checkpoint.best_by=answers/loss checkpoint.best_is=highest"));
    cr_assert_str_eq(best_name(worst), expected_best(worst, 12, 1, -1));
    cr_assert_str_neq(best_name(worst), best_name(usual));

    const char *kept_before = checkpoint_names(usual);
    job_fails(job_set(overfitting_job("usual", 14), "checkpoint.best_by=los"), EXIT_FAILURE, "los");
    assert_checkpoints(usual, kept_before);
}

// Step 2 is better than step 1, so its checkpoint takes the link and step 1's is removed.
Test(sets, the_best_is_right_after_a_kill) {
    static const char *const points[] = {"step-2.commit", "step-1.remove", "step-9.begin"};
    struct job *calm = job_run(overfitting_job("calm", 10));
    struct job *job = overfitting_job("job", 10);
    for (size_t i = 0; i < COUNT_OF(points); i++) {
        arm(points[i], SIGKILL);
        job_fails(job, 128 + SIGKILL, "");
        cr_assert(path_exists(job_path(job, "checkpoints/best/checkpoint.json")), "%s", points[i]);
    }
    cr_assert(unlink(job_path(job, "checkpoints/best")) == 0);
    cr_assert_str_eq(best_name(job_run(job)), best_name(calm));
    assert_checkpoints(job, checkpoint_names(calm));
    cr_assert(json_equal(job_lines(job, "eval"), job_lines(calm, "eval")));
}

// The job is left as a kill leaves it between a set's samples and its line.
Test(sets, samples_are_written_once_even_if_their_evaluation_was_cut_short) {
    const char *settings = "data.eval={'a':'data/prompts.jsonl','b':'data/prompts.jsonl'} "
                           "eval.every=1 checkpoint.every=1 log.eval_samples=5";
    struct job *calm = job_run(job_set(trial_job("calm", 2), "%s", settings));
    cr_assert_eq(json_array_size(job_lines(calm, "eval-samples")), 3 * 2 * 5);
    const json_t *last = job_line(calm, "eval-samples", -1);
    cr_assert(number_at(last, "step") == 2 && number_at(last, "row") == 4);
    cr_assert_str_eq(text_at(last, "set"), "b");

    struct job *job = job_run(job_set(trial_job("job", 1), "%s", settings));
    const char *lines = file_text(job_path(job, "eval.jsonl"));
    cr_assert(truncate(job_path(job, "eval.jsonl"), (off_t)strlen(lines) - 9) == 0);
    assert_same_result(calm, job_run(job_set(job, "training.steps=2")));
}
