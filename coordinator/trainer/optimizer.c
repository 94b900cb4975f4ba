// Clipping, bias correction and dynamic loss scaling.
#include "coordinator/trainer/optimizer.h"

#include <math.h>

#include "common/base/number.h"

struct loss_scale loss_scale_initial(const struct config *config) {
    return (struct loss_scale){
        .value = config->dtype == DTYPE_FP16 ? config->training.loss_scale.initial : 1};
}

static bool adjust_scale(const struct config_loss_scale *rule, bool overflowed,
                         struct loss_scale *scale, struct error *error) {
    if (!overflowed) {
        if (++scale->clean_updates >= rule->window)
            *scale = (struct loss_scale){.value = 2 * scale->value};
        return true;
    }
    if (scale->value <= rule->minimum) {
        error_set(error, "the gradient overflows fp16 even at a loss scale of %g", scale->value);
        return error_hint(error, "set dtype to \"bf16\", which has the range of fp32");
    }
    scale->clean_updates = 0;
    if (++scale->overflows >= rule->hysteresis)
        scale->value = fmax(scale->value / 2, rule->minimum);
    return true;
}

// With no scale to lower, gradients that stay non-finite come from the weights, and never recover.
static bool count_skips(const struct config *config, bool skipped, struct loss_scale *scale,
                        struct error *error) {
    enum { HOPELESS_STEPS = 10 };
    scale->overflows = skipped ? scale->overflows + 1 : 0;
    int64_t in_a_step = larger(1, config->training.minibatches * config->training.passes);
    if (scale->overflows / in_a_step < HOPELESS_STEPS)
        return true;
    error_set(error, "the gradient has not been finite in %lld updates in a row",
              (long long)scale->overflows);
    return error_hint(error, "if it never was, look for NaN in the models' weights; else lower "
                             "training.learning_rate, and prefer dtype \"bf16\" to \"fp16\"");
}

bool optimizer_decide(const struct config *config, const int64_t *versions,
                      struct gradient *gradients, size_t count, struct loss_scale *scale,
                      struct close_request *request, struct error *error) {
    const struct config_training *training = &config->training;
    *request = (struct close_request){0};
    bool finite = true;
    for (struct gradient *gradient = gradients; gradient < gradients + count; gradient++) {
        gradient->norm = sqrt(gradient->sum_of_squares) / scale->value;
        finite &= isfinite(gradient->norm);
        double excess =
            training->max_grad_norm > 0 ? (gradient->norm + 1e-6) / training->max_grad_norm : 1;
        double step = (double)versions[gradient->model] + 1;
        request->commit |= model_bit(gradient->model);
        request->updates[gradient->model] =
            (struct update){.gradient_scale = (float)(1 / (scale->value * fmax(1, excess))),
                            .learning_rate = (float)gradient->learning_rate,
                            .beta1 = (float)training->betas[0],
                            .beta2 = (float)training->betas[1],
                            .epsilon = (float)training->eps,
                            .weight_decay = (float)training->weight_decay,
                            .correction1 = (float)(1 - pow(training->betas[0], step)),
                            .correction2 = (float)(1 - pow(training->betas[1], step)),
                            .average_decay = (float)training->ema};
    }
    if (!finite)
        request->commit = 0;
    if (config->dtype != DTYPE_FP16 || !training->loss_scale.dynamic)
        return count_skips(config, !finite, scale, error);
    return adjust_scale(&training->loss_scale, !finite, scale, error);
}
