// Each warning comes, once, for the metrics of a run that has its fault, and for no others.
#include "common/base/random.h"
#include "coordinator/output/line.h"
#include "coordinator/output/warnings.h"
#include "tests/jobs/job.h"

enum { STEPS = 2000 };

static struct config grpo(void) {
    return (struct config){.task = TASK_GRPO,
                           .generation = {.max_new_tokens = 256, .temperature = 1, .top_p = 1},
                           .training = {.steps = STEPS, .loss_scale.dynamic = true},
                           .algorithm.advantage = ADVANTAGE_GROUP};
}

// A noisy run in fp16 that solves its task: the loss scale takes eight steps to settle, the groups
// end up flat, "format" reaches its maximum, and KL starts around zero.
static json_t *healthy_line(int step) {
    double learnt = 1 - exp(-step / 300.0), noise = random_bell(7, step);
    double reward = 0.2 + 0.8 * learnt, format = fmin(1, 0.5 + step / 100.0);
    return json_pack(
        "{si si sf sf s{sf} s{sf} sf sf sf sf sf sf si si sf}", "step", step, "samples", 64,
        "reward", reward, "reward_std", sqrt(reward * (1 - reward)), "rewards", "format", format,
        "reward_stds", "format", sqrt(format * (1 - format)), "flat_fraction", 0.3 + 0.7 * learnt,
        "kl", 30 * learnt * learnt + 0.05 * noise, "entropy", 1.5 - 1.3 * learnt,
        "completion_tokens", 100 + 10 * noise, "truncated_fraction", fabs(0.2 + 0.1 * noise),
        "repeated_fraction", step % 50 ? 0.0 : 0.1, "unrewarded", step % 20 == 0, "skipped_updates",
        step <= 8 || step % 1000 == 0, "loss_scale", 65536 / exp2(fmin(step, 8)));
}

// The kinds of the warnings, each followed by a space. `fault` overrides the lines after `from`.
static const char *kinds_given(struct config config, int from, const char *fault) {
    struct watch watch = {.config = &config};
    json_t *overrides = kept_json(json_loads(fault, 0, NULL));
    const char *kinds = "";
    cr_assert(overrides);
    for (int step = 1; step <= config.training.steps; step++) {
        json_t *line = kept_json(healthy_line(step));
        if (step > from)
            json_object_update(line, overrides);
        json_t *warnings = kept_json(warnings_after_step(&watch, line));
        for (size_t i = 0; i < json_array_size(warnings); i++) {
            const json_t *warning = json_array_get(warnings, i);
            cr_assert(line_step(warning) == step && step > from && *text_at(warning, "hint"));
            kinds = formatted("%s%s ", kinds, text_at(warning, "kind"));
        }
    }
    watch_free(&watch);
    return kinds;
}

Test(warnings, a_healthy_run_gets_none) {
    struct config config = grpo();
    cr_assert_str_empty(kinds_given(config, 0, "{}"));
    cr_assert_eq(json_array_size(kept_json(warnings_at_start(&config))), 0);
}

Test(warnings, each_fault_gets_its_own_once) {
    static const struct {
        const char *kinds;
        int from;
        const char *fault;
    } cases[] = {
        {"entropy ", 100, "{\"entropy\": 0.01}"},
        {"logprob_gap ", 100, "{\"logprob_gap\": 1e-7}"},
        {"logprob_gap ", 0, "{\"logprob_gap\": null}"},
        {"", 0, "{\"logprob_gap\": 0.0}"},
        {"repetition ", 100, "{\"repeated_fraction\": 0.9}"},
        {"kl_runaway ", 100, "{\"kl\": 400}"},
        {"kl_negative ", 100, "{\"kl\": -3}"},
        {"flat_groups ", 0, "{\"flat_fraction\": 0.95, \"reward\": 0.01}"},
        {"constant_reward ", 0, "{\"rewards\": {\"a\": 0.5}, \"reward_stds\": {\"a\": 0}}"},
        {"length_limit ", 100, "{\"truncated_fraction\": 0.7}"},
        {"skipped_updates ", 100, "{\"skipped_updates\": 1, \"loss_scale\": 8}"},
        {"skipped_updates ", 0, "{\"skipped_updates\": 1, \"loss_scale\": null}"},
        {"no_reward ", 0, "{\"unrewarded\": 64, \"reward\": null, \"entropy\": null}"},
        {"tool_errors ", 0, "{\"tool_calls\": 2, \"tool_errors\": 1.5}"},
        {"", 0, "{\"tool_calls\": 2, \"tool_errors\": 0.5}"},
        {"", 0, "{\"entropy\": 0.01}"}, // sure of itself from the start
        {"", 0, "{\"kl\": 400}"},       // a reference that is another model
        {"", 0, "{\"kl\": -0.001}"},    // rounding
        {"", 0, "{\"rewards\": {\"a\": 0.5}, \"reward_stds\": {\"a\": 0.5}}"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        cr_expect_str_eq(kinds_given(grpo(), cases[i].from, cases[i].fault), cases[i].kinds, "%s",
                         cases[i].fault);
}

Test(warnings, what_the_configuration_asks_for_is_no_fault) {
    struct config config = grpo();
    config.generation.ignore_eos = true;
    config.algorithm.advantage = ADVANTAGE_GAE;
    cr_assert_str_empty(
        kinds_given(config, 0, "{\"truncated_fraction\": 1, \"flat_fraction\": 1, \"reward\": 0}"));
}

Test(warnings, a_short_job_is_judged_at_its_end) {
    struct config config = grpo();
    config.training.steps = 1;
    cr_assert_str_eq(kinds_given(config, 0, "{\"truncated_fraction\": 1}"), "length_limit ");
}

Test(warnings, narrowed_sampling_matters_only_in_training) {
    struct config config = grpo();
    config.generation.top_k = 50;
    const json_t *warning = json_array_get(kept_json(warnings_at_start(&config)), 0);
    cr_assert(strstr(text_at(warning, "message"), "generation.top_k"));
    config.task = TASK_GENERATE;
    cr_assert_eq(json_array_size(kept_json(warnings_at_start(&config))), 0);
}

Test(warnings, chance_depends_on_the_number_of_pairs_and_waits_for_the_end) {
    static const struct {
        int step, rows;
        double accuracy;
        const char *verdict;
    } cases[] = {{9, 1000, 0.45, "below chance"},
                 {9, 100, 0.56, "near chance"},
                 {9, 100000, 0.51, "near chance"},
                 {9, 2000, 0.56, NULL},
                 {9, 2, 1, NULL},
                 {0, 1000, 0.5, NULL}};
    struct config config = {.task = TASK_REWARD, .training.steps = 9};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        json_t *line = kept_json(json_pack("{si si sf}", "step", cases[i].step, "rows",
                                           cases[i].rows, "accuracy", cases[i].accuracy));
        json_t *warning = json_array_get(kept_json(warnings_after_evaluation(&config, line)), 0);
        cr_assert(cases[i].verdict ? !!strstr(text_at(warning, "message"), cases[i].verdict)
                                   : !warning,
                  "case %zu", i);
    }
}
