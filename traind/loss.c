// Each loss, beside its derivative.
#include "traind/loss.h"

#include <math.h>

#include "common/base/number.h"

// A function's value and its derivative at one point.
struct with_slope {
    double value, slope;
};

static struct with_slope softplus(double x) {
    return (struct with_slope){fmax(x, 0) + log1p(exp(-fabs(x))), 1 / (1 + exp(-x))};
}

// Unlike fmin and fmax, this lets a NaN through, so that it reaches the gradient and is noticed.
static double clamp(double x, double low, double high) {
    return x < low ? low : x > high ? high : x;
}

static struct loss_batch slice(struct loss_batch batch, int64_t first, int64_t count) {
    return (struct loss_batch){.outputs = batch.outputs + first,
                               .entropies = batch.entropies + first,
                               .terms = batch.terms + first,
                               .d_outputs = batch.d_outputs + first,
                               .d_entropies = batch.d_entropies + first,
                               .count = count};
}

static void cross_entropy(const struct loss *loss, struct loss_batch batch,
                          struct loss_totals *totals) {
    for (int64_t i = 0; i < batch.count; i++) {
        totals->loss -= (double)batch.terms[i].weight * batch.outputs[i];
        batch.d_outputs[i] = -batch.terms[i].weight * loss->scale;
    }
}

static void value_loss(const struct loss *loss, struct loss_batch batch,
                       struct loss_totals *totals) {
    for (int64_t i = 0; i < batch.count; i++) {
        const struct term *term = &batch.terms[i];
        double value = batch.outputs[i];
        double reach = loss->value_clip ? loss->value_clip : INFINITY;
        double miss = value - term->target;
        double clipped_miss = clamp(value, term->old - reach, term->old + reach) - term->target;
        bool clipped = fabs(clipped_miss) > fabs(miss);
        totals->loss += term->weight * 0.5 * pow(clipped ? clipped_miss : miss, 2);
        totals->clipped += clipped;
        batch.d_outputs[i] = clipped ? 0 : (float)(miss * term->weight * loss->scale);
    }
}

// The clipped surrogate, and its derivative by the logarithm of the ratio.
static struct with_slope surrogate(const struct loss *loss, double ratio, double advantage,
                                   struct loss_totals *totals) {
    double plain = -advantage * ratio;
    double clipped = -advantage * clamp(ratio, 1 - loss->clip_low, 1 + loss->clip_high);
    struct with_slope result =
        clipped > plain ? (struct with_slope){clipped, 0} : (struct with_slope){plain, plain};
    totals->clipped += clipped > plain;
    double cap = -advantage * loss->dual_clip;
    if (loss->dual_clip && advantage < 0 && result.value > cap)
        result = (struct with_slope){cap, 0};
    return result;
}

// Outputs that share one ratio: a single token, or a whole sequence.
static void policy_run(const struct loss *loss, struct loss_batch run, struct loss_totals *totals) {
    double log_ratio = 0, ratio_slope = 0;
    for (int64_t i = 0; i < run.count; i++) {
        double change = (double)run.outputs[i] - run.terms[i].old;
        if (!run.terms[i].off_policy)
            totals->gap = larger_or_nan(totals->gap, fabs(change));
        log_ratio += change / (double)run.count;
    }
    for (int64_t i = 0; i < run.count; i++) {
        struct with_slope part = surrogate(loss, exp(log_ratio), run.terms[i].target, totals);
        totals->loss += run.terms[i].weight * part.value;
        ratio_slope += run.terms[i].weight * part.slope / (double)run.count;
    }
    for (int64_t i = 0; i < run.count; i++) {
        double weight = run.terms[i].weight, slope = ratio_slope;
        if (loss->kl_coef) {
            double d = (double)run.terms[i].reference - run.outputs[i];
            totals->loss += weight * loss->kl_coef * (expm1(d) - d);
            slope -= weight * loss->kl_coef * expm1(d);
        }
        totals->loss -= weight * loss->entropy_coef * run.entropies[i];
        totals->entropy += run.entropies[i];
        run.d_outputs[i] = (float)(slope * loss->scale);
        run.d_entropies[i] = (float)(-weight * loss->entropy_coef * loss->scale);
    }
}

static void policy_loss(const struct loss *loss, struct loss_batch batch,
                        struct loss_totals *totals) {
    for (int64_t first = 0, run = 0; first < batch.count; run++) {
        int64_t count = loss->sequence_ratio ? batch.sequence_outputs[run] : 1;
        policy_run(loss, slice(batch, first, count), totals);
        first += count;
    }
}

// How far the outputs exceed the reference's, in all.
static double sum_over_reference(struct loss_batch side) {
    double sum = 0;
    for (int64_t i = 0; i < side.count; i++)
        sum += (double)side.outputs[i] - side.terms[i].reference;
    return sum;
}

// A reward model's pair is DPO's with one output a side, no reference, beta 1 and no smoothing.
static void pair_loss(const struct loss *loss, struct loss_batch batch,
                      struct loss_totals *totals) {
    bool dpo = loss->kind == LOSS_DPO_PAIR;
    double beta = dpo ? loss->beta : 1, smoothing = dpo ? loss->label_smoothing : 0;
    for (int64_t first = 0, side = 0; side + 1 < batch.sequences; side += 2) {
        int64_t chosen = batch.sequence_outputs[side];
        struct loss_batch pair = slice(batch, first, chosen + batch.sequence_outputs[side + 1]);
        first += pair.count;
        if (pair.count == 0)
            continue;
        double weight = pair.terms[0].weight;
        double margin = beta * (sum_over_reference(slice(pair, 0, chosen)) -
                                sum_over_reference(slice(pair, chosen, pair.count - chosen)));
        struct with_slope right = softplus(-margin), wrong = softplus(margin);
        totals->loss += weight * ((1 - smoothing) * right.value + smoothing * wrong.value);
        totals->correct += margin > 0;
        double slope = weight * beta * (smoothing * wrong.slope - (1 - smoothing) * right.slope);
        for (int64_t i = 0; i < pair.count; i++)
            pair.d_outputs[i] = (float)((i < chosen ? slope : -slope) * loss->scale);
    }
}

bool loss_is_by_token(const struct loss *loss) {
    return loss->kind == LOSS_CROSS_ENTROPY || loss->kind == LOSS_VALUE ||
           (loss->kind == LOSS_POLICY && !loss->sequence_ratio);
}

void loss_evaluate(const struct loss *loss, struct loss_batch batch, struct loss_totals *totals) {
    static void (*const losses[LOSS_KINDS])(const struct loss *, struct loss_batch,
                                            struct loss_totals *) = {
        [LOSS_CROSS_ENTROPY] = cross_entropy,
        [LOSS_REWARD_PAIR] = pair_loss,
        [LOSS_DPO_PAIR] = pair_loss,
        [LOSS_POLICY] = policy_loss,
        [LOSS_VALUE] = value_loss,
    };
    if (losses[loss->kind])
        losses[loss->kind](loss, batch, totals);
}
