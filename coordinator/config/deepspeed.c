// Translates the `deepspeed` key, a DeepSpeed config, into native keys.
#include <fnmatch.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "coordinator/config/loader.h"

enum treatment {
    COPIED,   // becomes `native` as it is
    NUMBER,   // the next four are read by a translate_ function below
    COUNT,    //
    FLAG,     //
    WORD,     //
    SECTION,  // holds more keys
    PLANNED,  // tunes what the planner decides
    NEEDLESS, // has nothing to act on
    LACKED,   // asks for what Baton lacks, unless it is turned off
};

// The first row whose pattern matches a key says what happens to it.
static const struct foreign_key {
    const char *pattern;
    enum treatment treatment;
    const char *native;
} foreign_keys[] = {
    {"train_batch_size", COUNT, NULL},
    {"train_micro_batch_size_per_gpu", COUNT, NULL},
    {"gradient_accumulation_steps", COUNT, NULL},
    {"gradient_clipping", COPIED, "training.max_grad_norm"},
    {"steps_per_print", COPIED, "log.every"},
    {"wall_clock_breakdown", COPIED, "log.timing"},
    {"prescale_gradients", PLANNED, NULL},
    {"gradient_predivide_factor", PLANNED, NULL},
    {"zero_allow_untested_optimizer", NEEDLESS, NULL},
    {"zero_force_ds_cpu_optimizer", NEEDLESS, NULL},

    {"zero_optimization", SECTION, NULL},
    {"zero_optimization.stage", COPIED, "sharding.stage"},
    {"zero_optimization.offload_optimizer", SECTION, NULL},
    {"zero_optimization.offload_param", SECTION, NULL},
    {"zero_optimization.offload_*.device", WORD, NULL},
    {"zero_optimization.offload_*.pin_memory", PLANNED, NULL},
    {"zero_optimization.offload_*.nvme_path", NEEDLESS, NULL},
    {"zero_optimization.stage3_*", PLANNED, NULL},
    {"zero_optimization.*_bucket_size", PLANNED, NULL},
    {"zero_optimization.sub_group_size", PLANNED, NULL},
    {"zero_optimization.overlap_comm", PLANNED, NULL},
    {"zero_optimization.contiguous_gradients", PLANNED, NULL},
    {"zero_optimization.reduce_scatter", PLANNED, NULL},
    {"zero_optimization.allgather_partitions", PLANNED, NULL},
    {"zero_optimization.round_robin_gradients", PLANNED, NULL},
    {"zero_optimization.memory_efficient_linear", PLANNED, NULL},
    {"zero_optimization.zero_quantized_*", LACKED, NULL},

    {"fp16", SECTION, NULL},
    {"fp16.enabled", FLAG, NULL},
    {"fp16.loss_scale", NUMBER, NULL},
    {"fp16.initial_scale_power", NUMBER, NULL},
    {"fp16.loss_scale_window", COPIED, "training.loss_scale.window"},
    {"fp16.hysteresis", COPIED, "training.loss_scale.hysteresis"},
    {"fp16.min_loss_scale", COPIED, "training.loss_scale.minimum"},
    {"fp16.auto_cast", NEEDLESS, NULL},
    {"fp16.consecutive_hysteresis", LACKED, NULL},
    {"bf16", SECTION, NULL},
    {"bf16.enabled", FLAG, NULL},
    {"bfloat16", SECTION, NULL},
    {"bfloat16.enabled", FLAG, NULL},

    {"optimizer", SECTION, NULL},
    {"optimizer.type", WORD, NULL},
    {"optimizer.params", SECTION, NULL},
    {"optimizer.params.lr", NUMBER, NULL},
    {"optimizer.params.betas", COPIED, "training.betas"},
    {"optimizer.params.eps", COPIED, "training.eps"},
    {"optimizer.params.weight_decay", COPIED, "training.weight_decay"},
    {"optimizer.params.adam_w_mode", FLAG, NULL},
    {"optimizer.params.bias_correction", FLAG, NULL},
    {"optimizer.params.torch_adam", NEEDLESS, NULL},
    {"optimizer.params.amsgrad", LACKED, NULL},

    {"scheduler", SECTION, NULL},
    {"scheduler.type", WORD, NULL},
    {"scheduler.params", SECTION, NULL},
    {"scheduler.params.warmup_min_lr", NUMBER, NULL},
    {"scheduler.params.warmup_max_lr", NUMBER, NULL},
    {"scheduler.params.warmup_num_steps", COPIED, "training.warmup_steps"},
    {"scheduler.params.warmup_type", COPIED, "training.warmup_type"},
    {"scheduler.params.total_num_steps", COPIED, "training.schedule_steps"},
    {"scheduler.params.warmup_min_ratio", COPIED, "training.warmup_from"},
    {"scheduler.params.cos_min_ratio", COPIED, "training.decay_to"},

    {"tensorboard", SECTION, NULL},
    {"tensorboard.enabled", COPIED, "log.tensorboard"},
    {"tensorboard.output_path", NEEDLESS, NULL},
    {"tensorboard.job_name", NEEDLESS, NULL},

    {"hybrid_engine", SECTION, NULL},
    {"hybrid_engine.max_out_tokens", COPIED, "generation.max_total_tokens"},
    {"hybrid_engine.enabled", PLANNED, NULL},
    {"hybrid_engine.pin_parameters", PLANNED, NULL},
    {"hybrid_engine.release_inference_cache", PLANNED, NULL},
    {"hybrid_engine.inference_tp_size", NUMBER, NULL},
    {"hybrid_engine.tp_gather_partition_size", PLANNED, NULL},

    {"amp", LACKED, NULL},
    {"wandb", LACKED, NULL},
    {"csv_monitor", LACKED, NULL},
    {"comms_logger", LACKED, NULL},
    {"flops_profiler", LACKED, NULL},
    {"autotuning", LACKED, NULL},
    {"elasticity", LACKED, NULL},
    {"sparse_gradients", LACKED, NULL},
    {"dump_state", LACKED, NULL},
};

struct translation {
    struct loader *loader;
    json_t *document;                // native
    const json_t *source;            // DeepSpeed's
    struct buffer planned, needless; // names, for the notices
};

// NULL for a key that is absent, null or "auto".
static json_t *given(const json_t *document, const char *key) {
    json_t *value = document_get(document, key);
    return document_is_word(value, "auto") ? NULL : value;
}

// Sets `native` to `value`, which it takes over, on behalf of DeepSpeed's `key`.
static bool assign(struct translation *translation, const char *key, const char *native,
                   json_t *value, struct error *error) {
    struct loader *loader = translation->loader;
    const json_t *other = given(translation->document, native);
    loader_keep_json(loader, value);
    if (other && !document_same(other, value) &&
        !(json_is_string(value) && document_is_word(other, json_string_value(value)))) {
        error_set(error, "DeepSpeed's %s asks for %s %s, but %s is %s", key, native,
                  document_excerpt(value).text, loader_name(loader, native, other),
                  document_excerpt(other).text);
        return error_hint(error, "remove one of them, or make DeepSpeed's \"auto\"");
    }
    loader_mark(loader, value, loader_keep(loader, text_format("DeepSpeed's %s", key)),
                loader->folder);
    return document_set(translation->document, native, value, error);
}

// Applies DeepSpeed's default for a `key` that its config leaves out, unless `native` is set.
static bool assume(struct translation *translation, const char *key, const char *native,
                   const char *value, struct error *error) {
    return document_get(translation->source, key) || given(translation->document, native) ||
           assign(translation, key, native, document_value(value), error);
}

static bool refuse(const struct translation *translation, const char *key, const char *hint,
                   struct error *error) {
    const json_t *value = document_get(translation->source, key);
    error_set(error, "DeepSpeed's %s is %s, which Baton does not support", key,
              value ? document_excerpt(value).text : "missing");
    return error_hint(error, "%s", hint);
}

static bool refuse_unknown(const char *key, struct error *error) {
    const char *nearest = NULL;
    size_t nearest_distance = 4;
    for (size_t i = 0; i < COUNT_OF(foreign_keys); i++) {
        size_t distance = spelling_distance(key, foreign_keys[i].pattern);
        if (distance < nearest_distance) {
            nearest = foreign_keys[i].pattern;
            nearest_distance = distance;
        }
    }
    error_set(error, "DeepSpeed's %s is not a key that Baton supports", key);
    return nearest
               ? error_hint(error, "did you mean %s?", nearest)
               : error_hint(error, "remove it; docs/from-deepspeed.md lists the supported keys");
}

static bool require(bool holds, const char *key, const char *takes, const json_t *value,
                    struct error *error) {
    if (holds)
        return true;
    error_set(error, "DeepSpeed's %s must be %s, not %s", key, takes, document_excerpt(value).text);
    return error_hint(error, "correct it, or make it \"auto\"");
}

static bool walk(struct translation *translation, const char *section, json_t *object,
                 struct error *error);

static bool treat(struct translation *translation, const struct foreign_key *row, const char *key,
                  json_t *value, struct error *error) {
    double number = json_is_number(value) ? json_number_value(value) : -1;
    struct buffer *names =
        row->treatment == PLANNED ? &translation->planned : &translation->needless;
    switch (row->treatment) {
    case COPIED:
        return assign(translation, key, row->native, json_deep_copy(value), error);
    case NUMBER:
        return require(number >= 0, key, "a number from 0", value, error);
    case COUNT:
        return require(number >= 1 && number <= 1 << 24 && number == floor(number), key,
                       "a whole number from 1 to 16777216", value, error);
    case FLAG:
        return require(json_is_boolean(value), key, "true or false", value, error);
    case WORD:
        return require(json_is_string(value), key, "a string", value, error);
    case SECTION:
        return require(json_is_object(value), key, "an object", value, error) &&
               walk(translation, key, value, error);
    case PLANNED:
    case NEEDLESS:
        buffer_printf(names, "%s%s", names->bytes ? ", " : "", key);
        break;
    case LACKED:
        return json_is_false(value) || json_is_false(json_object_get(value, "enabled")) ||
               refuse(translation, key, "remove it, or turn it off", error);
    }
    return true;
}

static bool walk(struct translation *translation, const char *section, json_t *object,
                 struct error *error) {
    const char *name;
    json_t *value;
    json_object_foreach(object, name, value) {
        const char *key = loader_keep(translation->loader, key_join(section, name));
        size_t row = 0;
        while (row < COUNT_OF(foreign_keys) && fnmatch(foreign_keys[row].pattern, key, 0) != 0)
            row++;
        if (row == COUNT_OF(foreign_keys) || strchr(name, '.'))
            return refuse_unknown(key, error);
        if (given(object, name) && !treat(translation, &foreign_keys[row], key, value, error))
            return false;
    }
    return true;
}

static bool translate_offload(struct translation *translation, const char *key, const char *native,
                              bool possible, struct error *error) {
    const json_t *device = given(translation->source, key);
    bool to_host = document_is_word(device, "cpu");
    if (device && !to_host && !document_is_word(device, "none"))
        return refuse(translation, key, "use \"cpu\" or \"none\"", error);
    if (to_host && !possible)
        loader_notice(translation->loader, "%s has no effect below stage 3, as in DeepSpeed", key);
    return !device || assign(translation, key, native, json_boolean(to_host && possible), error);
}

static bool translate_offloads(struct translation *translation, struct error *error) {
    const json_t *stage = given(translation->source, "zero_optimization.stage");
    return translate_offload(translation, "zero_optimization.offload_optimizer.device",
                             "sharding.offload_optimizer", true, error) &&
           translate_offload(translation, "zero_optimization.offload_param.device",
                             "sharding.offload_parameters", !stage || json_number_value(stage) == 3,
                             error);
}

static bool translate_precision(struct translation *translation, struct error *error) {
    static const struct {
        const char *key, *dtype;
    } switches[] = {
        {"fp16.enabled", "fp16"}, {"bf16.enabled", "bf16"}, {"bfloat16.enabled", "bf16"}};
    for (size_t i = 0; i < COUNT_OF(switches); i++) {
        const char *key = switches[i].key, *dtype = switches[i].dtype;
        const json_t *enabled = given(translation->source, key);
        if (json_is_true(enabled) && !assign(translation, key, "dtype", json_string(dtype), error))
            return false;
        if (json_is_false(enabled) &&
            document_is_word(given(translation->document, "dtype"), dtype)) {
            error_set(error, "DeepSpeed's %s is false, but dtype is \"%s\"", key, dtype);
            return error_hint(error, "remove one of them, or make DeepSpeed's \"auto\"");
        }
    }
    const char *fixed = "fp16.loss_scale", *power = "fp16.initial_scale_power";
    const json_t *scale = given(translation->source, fixed);
    const json_t *exponent = given(translation->source, power);
    bool dynamic = json_number_value(scale) == 0;
    if (scale &&
        !assign(translation, fixed, "training.loss_scale.dynamic", json_boolean(dynamic), error))
        return false;
    if (!dynamic)
        return assign(translation, fixed, "training.loss_scale.initial", json_deep_copy(scale),
                      error);
    return !exponent ||
           (require(json_number_value(exponent) < 128, power, "below 128", exponent, error) &&
            assign(translation, power, "training.loss_scale.initial",
                   json_real(exp2(json_number_value(exponent))), error));
}

static bool translate_optimizer(struct translation *translation, struct error *error) {
    const json_t *source = translation->source, *type = given(source, "optimizer.type");
    if (!given(source, "optimizer"))
        return true;
    if (type && !document_is_word(type, "Adam") && !document_is_word(type, "AdamW"))
        return refuse(translation, "optimizer.type", "use Adam or AdamW", error);
    if (json_is_false(given(source, "optimizer.params.bias_correction")))
        return refuse(translation, "optimizer.params.bias_correction", "remove it", error);
    if (json_is_false(given(source, "optimizer.params.adam_w_mode")) &&
        !document_is_word(type, "AdamW") &&
        json_number_value(given(translation->document, "training.weight_decay")) > 0)
        return refuse(translation, "optimizer.params.adam_w_mode",
                      "weight decay is always AdamW's: remove the key, or the decay", error);
    return assume(translation, "optimizer.params.betas", "training.betas", "[0.9, 0.999]", error);
}

// A scheduler's peak replaces the optimizer's rate, as it does in DeepSpeed.
static bool translate_rate(struct translation *translation, struct error *error) {
    const char *peak = "scheduler.params.warmup_max_lr", *plain = "optimizer.params.lr";
    const char *key = given(translation->source, peak) ? peak : plain;
    const json_t *rate = given(translation->source, key),
                 *unused = given(translation->source, plain);
    if (unused && !document_same(rate, unused))
        loader_notice(translation->loader, "%s replaces %s, as in DeepSpeed", peak, plain);
    return !rate || assign(translation, key, "training.learning_rate", json_deep_copy(rate), error);
}

// warmup_min_lr is a rate, where the native keys are shares of the peak.
static bool translate_floor(struct translation *translation, bool decays, struct error *error) {
    const char *key = "scheduler.params.warmup_min_lr";
    double lowest = json_number_value(given(translation->source, key));
    double peak = json_number_value(given(translation->document, "training.learning_rate"));
    if (lowest == 0)
        return true;
    if (lowest > peak) {
        error_set(error, "DeepSpeed's %s needs a peak rate that is at least as high", key);
        return error_hint(error, "set warmup_max_lr or training.learning_rate");
    }
    return assign(translation, key, "training.warmup_from", json_real(lowest / peak), error) &&
           (!decays ||
            assign(translation, key, "training.decay_to", json_real(lowest / peak), error));
}

static bool translate_scheduler(struct translation *translation, struct error *error) {
    static const struct {
        const char *type, *schedule;
    } types[] = {[SCHEDULE_CONSTANT] = {"WarmupLR", "constant"},
                 [SCHEDULE_LINEAR] = {"WarmupDecayLR", "linear"},
                 [SCHEDULE_COSINE] = {"WarmupCosineLR", "cosine"}};
    if (!given(translation->source, "scheduler"))
        return true;
    size_t kind = 0;
    while (kind < COUNT_OF(types) &&
           !document_is_word(given(translation->source, "scheduler.type"), types[kind].type))
        kind++;
    if (kind == COUNT_OF(types))
        return refuse(translation, "scheduler.type",
                      "use WarmupLR, WarmupDecayLR or WarmupCosineLR", error);
    return assign(translation, "scheduler.type", "training.schedule",
                  json_string(types[kind].schedule), error) &&
           assume(translation, "scheduler.params.warmup_type", "training.warmup_type", "log",
                  error) &&
           assume(translation, "scheduler.params.warmup_num_steps", "training.warmup_steps", "1000",
                  error) &&
           (kind != SCHEDULE_COSINE || assume(translation, "scheduler.params.cos_min_ratio",
                                              "training.decay_to", "1e-4", error)) &&
           translate_floor(translation, kind == SCHEDULE_LINEAR, error);
}

// It has its effect once the ranks are known.
static void note_inference_tp_size(const struct translation *translation) {
    double size = json_number_value(given(translation->source, "hybrid_engine.inference_tp_size"));
    bool is_off = json_is_false(given(translation->source, "hybrid_engine.enabled"));
    if (size > 1 && !is_off && !document_get(translation->document, "generation.tensor_parallel"))
        translation->loader->config->inference_tp_size = (int64_t)fmin(size, 1 << 20);
}

static bool translate_batch(struct translation *translation, struct error *error) {
    const json_t *source = translation->source, *total = given(source, "train_batch_size");
    const json_t *native = given(translation->document, "training.batch_size");
    translation->loader->config->batch_rule = (struct config_batch_rule){
        .total = (int64_t)json_number_value(total),
        .micro = (int64_t)json_number_value(given(source, "train_micro_batch_size_per_gpu")),
        .accumulation = (int64_t)json_number_value(given(source, "gradient_accumulation_steps")),
        .native = native != NULL,
    };
    return !total || assign(translation, "train_batch_size", "training.batch_size",
                            json_deep_copy(total), error);
}

static json_t *read_source(struct loader *loader, json_t *value, struct error *error) {
    const char *path;
    if (json_is_object(value))
        return value;
    if (!json_string_length(value)) {
        error_set(error, "deepspeed must be an object or a path, not %s",
                  document_excerpt(value).text);
        error_hint(error, "give the path of a ds_config.json, or its contents");
        return NULL;
    }
    if (!paths_resolve(loader, KEY_PATH, value, &path, error))
        return NULL;
    return loader_keep_json(loader, document_read(path, NULL, error));
}

bool deepspeed_translate(struct loader *loader, json_t *document, struct error *error) {
    json_t *value = document_get(document, "deepspeed");
    json_t *source = value ? read_source(loader, value, error) : NULL;
    if (!source)
        return !value;
    struct translation translation = {.loader = loader, .document = document, .source = source};
    bool ok = walk(&translation, "", source, error) && translate_batch(&translation, error) &&
              translate_offloads(&translation, error) && translate_precision(&translation, error) &&
              translate_optimizer(&translation, error) && translate_rate(&translation, error) &&
              translate_scheduler(&translation, error);
    note_inference_tp_size(&translation);
    if (translation.planned.bytes)
        loader_notice(loader, "the planner takes over DeepSpeed's %s", translation.planned.data);
    if (translation.needless.bytes)
        loader_notice(loader, "Baton has no use for DeepSpeed's %s", translation.needless.data);
    buffer_free(&translation.planned);
    buffer_free(&translation.needless);
    return ok;
}

// Only the product of the three sizes affects learning; the planner cuts the micro-batches.
bool config_set_ranks(struct config *config, int64_t ranks, struct error *error) {
    for (int64_t degree = 2; degree <= config->inference_tp_size && degree <= ranks; degree++)
        if (ranks % degree == 0)
            config->generation.tensor_parallel = degree;
    const struct config_batch_rule *rule = &config->batch_rule;
    int64_t *size = &config->training.batch_size;
    int64_t accumulation = rule->accumulation ? rule->accumulation : 1;
    double product = (double)(rule->micro ? rule->micro : 1) * (double)accumulation * (double)ranks;
    bool fixed = rule->total || rule->native;
    // With a size and one factor, the other factor is whatever makes up the size.
    bool whole = rule->micro && (rule->accumulation || !rule->total);
    bool fits = whole ? product == (double)*size : fmod((double)*size, product) == 0;
    if (rule->micro && !fixed && product <= 1 << 24) {
        *size = (int64_t)product;
    } else if ((rule->micro || (rule->accumulation && rule->total)) && !fits) {
        error_set(
            error,
            "DeepSpeed's train_micro_batch_size_per_gpu × gradient_accumulation_steps × %" PRId64
            " ranks is %s%.0f, but %s is %" PRId64,
            ranks, whole ? "" : "a multiple of ", product,
            rule->total ? "its train_batch_size" : "training.batch_size", *size);
        return error_hint(error,
                          "give only the whole batch's size, which suits any number of ranks");
    }
    return settle_batches(config, error);
}
