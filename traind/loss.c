// Each loss, beside its derivative.
#include "traind/loss.h"

#include <math.h>

#include "common/base/number.h"

// A function's value and its derivative at one point.
struct with_slope {
    double value, slope;
};

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static struct with_slope softplus(double x) {
    return (struct with_slope){fmax(x, 0) + log1p(exp(-fabs(x))), sigmoid(x)};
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

// One token's part of a policy's loss. Its log-prob acts on that through the ratio, or directly.
struct surrogate {
    double value;
    double by_log_ratio, by_logprob; // the derivatives
    bool clipped;
};

static struct surrogate clip(const struct loss *loss, double ratio, double logprob,
                             const struct term *term) {
    (void)logprob;
    double advantage = term->target, plain = -advantage * ratio;
    double clipped = -advantage * clamp(ratio, 1 - loss->clip_low, 1 + loss->clip_high);
    struct surrogate result = clipped > plain ? (struct surrogate){clipped, .clipped = true}
                                              : (struct surrogate){plain, .by_log_ratio = plain};
    double cap = -advantage * loss->dual_clip;
    if (loss->dual_clip && advantage < 0 && result.value > cap)
        result = (struct surrogate){cap, .clipped = result.clipped};
    return result;
}

// The ratio only weighs the token, so one that is clipped keeps a gradient.
static struct surrogate cispo(const struct loss *loss, double ratio, double logprob,
                              const struct term *term) {
    double weight = clamp(ratio, 1 - loss->clip_low, 1 + loss->clip_high);
    double slope = -term->target * weight;
    return (struct surrogate){slope * logprob, .by_logprob = slope, .clipped = weight != ratio};
}

// The trust region bounds the change in the token's probability, instead of the ratio.
static struct surrogate dppo(const struct loss *loss, double ratio, double logprob,
                             const struct term *term) {
    double change = exp(logprob) - exp((double)term->old);
    if (term->target > 0 ? change > loss->clip_high : change < -loss->clip_low)
        return (struct surrogate){.clipped = true};
    double slope = -term->target * clamp(ratio, 0, loss->dual_clip ? loss->dual_clip : INFINITY);
    return (struct surrogate){slope * logprob, .by_logprob = slope};
}

static struct surrogate surrogate_at(const struct loss *loss, struct loss_batch run, int64_t i,
                                     double ratio) {
    static struct surrogate (*const surrogates[LOSS_KINDS])(const struct loss *, double, double,
                                                            const struct term *) = {
        [LOSS_POLICY] = clip, [LOSS_CISPO] = cispo, [LOSS_DPPO] = dppo};
    return surrogates[loss->kind](loss, ratio, run.outputs[i], &run.terms[i]);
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
    double ratio = exp(log_ratio);
    for (int64_t i = 0; i < run.count; i++) {
        struct surrogate part = surrogate_at(loss, run, i, ratio);
        totals->loss += run.terms[i].weight * part.value;
        totals->clipped += part.clipped;
        ratio_slope += run.terms[i].weight * part.by_log_ratio / (double)run.count;
    }
    for (int64_t i = 0; i < run.count; i++) {
        double weight = run.terms[i].weight;
        double slope = ratio_slope + weight * surrogate_at(loss, run, i, ratio).by_logprob;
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

// The chosen or the rejected sequence of a pair.
struct side {
    double sum;   // of its outputs
    double gain;  // how far they exceed the reference's, in all
    double count; // of them, and at least 1
};

static struct side side_of(struct loss_batch batch) {
    struct side side = {.count = (double)larger(batch.count, 1)};
    for (int64_t i = 0; i < batch.count; i++) {
        side.sum += batch.outputs[i];
        side.gain += (double)batch.outputs[i] - batch.terms[i].reference;
    }
    return side;
}

struct pair {
    struct side chosen, rejected;
    double beta, smoothing;
};

static double margin_of(struct pair pair) {
    return pair.beta * (pair.chosen.gain - pair.rejected.gain);
}

// A pair's loss, and its derivative by any one output of each side.
struct preference {
    double value, by_chosen, by_rejected;
};

static struct preference logistic(struct pair pair) {
    struct with_slope right = softplus(-margin_of(pair)), wrong = softplus(margin_of(pair));
    double slope = pair.beta * (pair.smoothing * wrong.slope - (1 - pair.smoothing) * right.slope);
    return (struct preference){(1 - pair.smoothing) * right.value + pair.smoothing * wrong.value,
                               slope, -slope};
}

static struct preference ipo(struct pair pair) {
    double miss = pair.chosen.gain / pair.chosen.count - pair.rejected.gain / pair.rejected.count -
                  1 / (2 * pair.beta);
    return (struct preference){miss * miss, 2 * miss / pair.chosen.count,
                               -2 * miss / pair.rejected.count};
}

static struct preference apo_zero(struct pair pair) {
    double chosen = sigmoid(-pair.beta * pair.chosen.gain);
    double rejected = sigmoid(pair.beta * pair.rejected.gain);
    return (struct preference){chosen + rejected, -pair.beta * chosen * (1 - chosen),
                               pair.beta * rejected * (1 - rejected)};
}

// The first `chosen` outputs are the chosen side's. A reward model's pair is DPO's with one output
// a side, no reference, beta 1 and no smoothing.
static void pair_run(const struct loss *loss, struct loss_batch run, int64_t chosen,
                     struct loss_totals *totals) {
    static struct preference (*const preferences[LOSS_KINDS])(struct pair) = {
        [LOSS_REWARD_PAIR] = logistic,
        [LOSS_DPO_PAIR] = logistic,
        [LOSS_IPO_PAIR] = ipo,
        [LOSS_APO_ZERO_PAIR] = apo_zero};
    bool reward = loss->kind == LOSS_REWARD_PAIR;
    struct pair pair = {side_of(slice(run, 0, chosen)),
                        side_of(slice(run, chosen, run.count - chosen)), reward ? 1 : loss->beta,
                        reward ? 0 : loss->label_smoothing};
    struct preference result = preferences[loss->kind](pair);
    double weight = run.terms[0].weight;
    totals->loss += weight * result.value - loss->sft_weight * pair.chosen.sum;
    totals->correct += margin_of(pair) > 0;
    totals->margin += margin_of(pair);
    totals->chosen += pair.chosen.sum;
    totals->rejected += pair.rejected.sum;
    for (int64_t i = 0; i < run.count; i++) {
        double slope =
            i < chosen ? weight * result.by_chosen - loss->sft_weight : weight * result.by_rejected;
        run.d_outputs[i] = (float)(slope * loss->scale);
    }
}

static void pair_loss(const struct loss *loss, struct loss_batch batch,
                      struct loss_totals *totals) {
    for (int64_t first = 0, side = 0; side + 1 < batch.sequences; side += 2) {
        int64_t chosen = batch.sequence_outputs[side];
        int64_t count = chosen + batch.sequence_outputs[side + 1];
        if (count)
            pair_run(loss, slice(batch, first, count), chosen, totals);
        first += count;
    }
}

bool loss_is_by_token(const struct loss *loss) {
    return loss->kind == LOSS_CROSS_ENTROPY || loss->kind == LOSS_VALUE ||
           (loss_is_policy(loss->kind) && !loss->sequence_ratio);
}

void loss_evaluate(const struct loss *loss, struct loss_batch batch, struct loss_totals *totals) {
    static void (*const losses[LOSS_KINDS])(const struct loss *, struct loss_batch,
                                            struct loss_totals *) = {
        [LOSS_CROSS_ENTROPY] = cross_entropy,
        [LOSS_REWARD_PAIR] = pair_loss,
        [LOSS_DPO_PAIR] = pair_loss,
        [LOSS_IPO_PAIR] = pair_loss,
        [LOSS_APO_ZERO_PAIR] = pair_loss,
        [LOSS_POLICY] = policy_loss,
        [LOSS_CISPO] = policy_loss,
        [LOSS_DPPO] = policy_loss,
        [LOSS_VALUE] = value_loss,
    };
    if (losses[loss->kind])
        losses[loss->kind](loss, batch, totals);
}
