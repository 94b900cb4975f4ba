// Each loss's slopes are its derivatives, and an update follows the rules of clipping and scaling.
#include <math.h>

#include "coordinator/trainer/optimizer.h"
#include "tests/core/dice.h"
#include "tests/support/support.h"
#include "traind/loss.h"

enum { OUTPUTS = 12 };
static const int32_t lengths[] = {3, 1, 2, 6};

struct problem {
    struct loss loss;
    float outputs[OUTPUTS], entropies[OUTPUTS];
    struct term terms[OUTPUTS];
    float d_outputs[OUTPUTS], d_entropies[OUTPUTS];
};

static struct problem random_problem(struct loss loss, uint64_t seed) {
    struct dice dice = {.seed = seed};
    struct problem problem = {.loss = loss};
    problem.loss.scale = seed % 2 ? 1024 : 1;
    for (int i = 0; i < OUTPUTS; i++) {
        float logprob = roll_real(&dice, -3, 0);
        problem.outputs[i] = logprob;
        problem.entropies[i] = roll_real(&dice, 0, 3);
        problem.terms[i].weight = roll_real(&dice, 0.1F, 1);
        problem.terms[i].old = logprob + roll_real(&dice, -0.6F, 0.6F);
        problem.terms[i].reference = logprob + roll_real(&dice, -1, 1);
        problem.terms[i].target = roll_real(&dice, -2, 2);
    }
    return problem;
}

static struct loss_totals evaluate(struct problem *problem) {
    struct loss_totals totals = {0};
    loss_evaluate(&problem->loss,
                  (struct loss_batch){problem->outputs, problem->entropies, problem->terms,
                                      problem->d_outputs, problem->d_entropies, OUTPUTS, lengths,
                                      COUNT_OF(lengths)},
                  &totals);
    return totals;
}

// The slope of the loss on one side of the present point.
static double difference(struct problem *problem, float *input, float step) {
    float start = *input;
    double before = evaluate(problem).loss, moved = (double)(*input += step) - start;
    double after = evaluate(problem).loss;
    *input = start;
    return (after - before) / moved;
}

// A clamp may begin within the step on one side, but not on both.
static void assert_derivative(struct problem *problem, float *input, float slope) {
    double left = difference(problem, input, -0x1p-18F);
    double right = difference(problem, input, 0x1p-18F), unscaled = slope / problem->loss.scale;
    cr_assert(fmin(fabs(left - unscaled), fabs(right - unscaled)) < 2e-5,
              "the slope is %g, and the differences are %g and %g", unscaled, left, right);
}

static void assert_slopes(struct loss loss, bool clips) {
    double clipped = 0;
    for (uint64_t seed = 0; seed < 30; seed++) {
        struct problem problem = random_problem(loss, seed);
        clipped += evaluate(&problem).clipped;
        const struct problem solved = problem;
        for (int i = 0; i < OUTPUTS; i++) {
            assert_derivative(&problem, &problem.outputs[i], solved.d_outputs[i]);
            assert_derivative(&problem, &problem.entropies[i], solved.d_entropies[i]);
        }
    }
    cr_assert_eq(clipped > 0, clips);
}

// A NaN must reach the gradient, for that is how an overflow in the forward pass is noticed.
static void assert_nan_gets_through(struct loss loss) {
    struct problem problem = random_problem(loss, 0);
    problem.outputs[0] = NAN;
    cr_assert(isnan(evaluate(&problem).loss));
    cr_assert(loss.kind == LOSS_CROSS_ENTROPY || isnan(problem.d_outputs[0]));
    cr_assert(!loss_is_policy(loss.kind) || isnan(evaluate(&problem).gap));
}

#define LOSS(name, clips, ...)                               \
    Test(loss, name) {                                       \
        assert_slopes((struct loss){__VA_ARGS__}, clips);    \
        assert_nan_gets_through((struct loss){__VA_ARGS__}); \
    }
#define POLICY .kind = LOSS_POLICY, .clip_low = 0.2F, .clip_high = 0.28F

LOSS(cross_entropy, false, .kind = LOSS_CROSS_ENTROPY)
LOSS(reward_pairs, false, .kind = LOSS_REWARD_PAIR)
LOSS(dpo, false, .kind = LOSS_DPO_PAIR, .beta = 0.3F)
LOSS(smoothed_dpo, false, .kind = LOSS_DPO_PAIR, .beta = 0.3F, .label_smoothing = 0.2F)
LOSS(dpo_with_sft, false, .kind = LOSS_DPO_PAIR, .beta = 0.3F, .sft_weight = 0.25F)
LOSS(ipo, false, .kind = LOSS_IPO_PAIR, .beta = 0.3F)
LOSS(apo_zero, false, .kind = LOSS_APO_ZERO_PAIR, .beta = 0.3F)
LOSS(values, false, .kind = LOSS_VALUE)
LOSS(clipped_values, true, .kind = LOSS_VALUE, .value_clip = 0.2F)
LOSS(policy, true, POLICY)
LOSS(policy_with_dual_clip, true, POLICY, .dual_clip = 1.3F)
LOSS(policy_with_kl_and_entropy, true, POLICY, .kl_coef = 0.4F, .entropy_coef = 0.1F)
LOSS(policy_by_sequence, true, POLICY, .sequence_ratio = true, .kl_coef = 0.4F, .dual_clip = 1.1F)

// These hold the ratio constant, so their slopes are not their values' derivatives. The jobs'
// tests compare them with autograd.
Test(loss, cispo_and_dppo_let_a_nan_through) {
    assert_nan_gets_through((struct loss){.kind = LOSS_CISPO, .clip_low = 1, .clip_high = 4});
    assert_nan_gets_through((struct loss){.kind = LOSS_DPPO, .dual_clip = 20});
}

struct optimizer {
    struct config config;
    struct loss_scale scale;
    struct gradient gradients[2];
    struct close_request closing;
};

static struct optimizer optimizer_for(enum dtype dtype) {
    struct optimizer optimizer = {
        .config = {.dtype = dtype,
                   .training = {.max_grad_norm = 1,
                                .betas = {0.9, 0.95},
                                .loss_scale = {true, 8, 1, .window = 3, .hysteresis = 2}}}};
    optimizer.scale = loss_scale_initial(&optimizer.config);
    return optimizer;
}

// Takes the true norms of the gradients of models 0 and 2.
static bool decide(struct optimizer *optimizer, double first, double second, struct error *error) {
    double scale = optimizer->scale.value;
    optimizer->gradients[0] = (struct gradient){.sum_of_squares = pow(first * scale, 2)};
    optimizer->gradients[1] =
        (struct gradient){.model = 2, .sum_of_squares = pow(second * scale, 2)};
    return optimizer_decide(&optimizer->config, (const int64_t[]){0, 0, 4}, optimizer->gradients, 2,
                            &optimizer->scale, &optimizer->closing, error);
}

Test(update, each_model_is_unscaled_clipped_and_corrected_by_itself) {
    struct error error;
    struct optimizer optimizer = optimizer_for(DTYPE_FP16);
    assert_ok(decide(&optimizer, 0.5, 4, &error));
    const struct update *updates = optimizer.closing.updates;
    cr_assert(optimizer.gradients[0].norm == 0.5 && optimizer.gradients[1].norm == 4);
    cr_assert_float_eq(updates[0].gradient_scale, 1.0 / 8, 1e-7);
    cr_assert_float_eq(updates[2].gradient_scale, 1.0 / 8 / 4, 1e-7);
    cr_assert_float_eq(updates[0].correction1, 0.1, 1e-7);
    cr_assert_float_eq(updates[2].correction2, 1 - pow(0.95, 5), 1e-7);
}

// In `history`, . is a clean update and ! an overflow. `scales` has the scale after each.
static void assert_scales(struct optimizer *optimizer, const char *history, const char *scales) {
    struct error error;
    for (size_t i = 0; history[i]; i++) {
        assert_ok(decide(optimizer, 1, history[i] == '.' ? 1 : i % 2 ? NAN : INFINITY, &error));
        cr_assert_eq(optimizer->closing.commit, history[i] == '.' ? 5 : 0);
        cr_assert_eq(optimizer->scale.value, scales[i] - '0', "after %.*s", (int)i + 1, history);
    }
}

Test(update, the_loss_scale_halves_after_its_hysteresis_and_doubles_after_its_window) {
    struct error error;
    struct optimizer optimizer = optimizer_for(DTYPE_FP16);
    assert_scales(&optimizer, "..!.!..!...!!!", "88884442224421");
    assert_refused(decide(&optimizer, INFINITY, 1, &error), "overflows fp16");
    cr_assert(strstr(error.hint, "bf16"));
}

Test(update, a_fixed_scale_and_other_dtypes_only_skip) {
    struct optimizer fixed = optimizer_for(DTYPE_FP16), wide = optimizer_for(DTYPE_BF16);
    fixed.config.training.loss_scale.dynamic = false;
    assert_scales(&fixed, "!!!....", "8888888");
    assert_scales(&wide, "!!!....", "1111111");
}
