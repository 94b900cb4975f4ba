// Reads the rope types. transformers 4 writes rope_theta and rope_scaling, and 5 puts both in
// rope_parameters, under each type of layer if those differ.
#include "common/weights/rope.h"

#include <math.h>
#include <string.h>

#include "common/base/memory.h"

// One layer's rope while it is read.
struct rope {
    const json_t *config, *parameters; // the second may be NULL
    json_t *merged; // owned, or NULL: rope_scaling over the layer type's own parameters
    const struct model_shape *shape;
    const struct rope_rules *rules;
    struct attention_shape *attention;
    struct rotary_scaling *scaling;
};

// Null and 0 stand for the default.
static bool read_optional(const struct rope *rope, const char *key, float *value,
                          struct error *error) {
    float found = 0;
    bool ok = settings_real(rope->parameters, key, &found, error);
    *value = found > 0 ? found : *value;
    return ok;
}

// A value beside the rope's parameters goes before one among them.
static bool read_original_positions(const struct rope *rope, struct error *error) {
    static const char key[] = "original_max_position_embeddings";
    int32_t *positions = &rope->scaling->original_positions;
    *positions = rope->shape->max_positions;
    if (!settings_size(rope->parameters, key, MAX_POSITIONS, positions, error))
        return false;
    if (rope->rules->original_positions)
        *positions = rope->rules->original_positions;
    return settings_size(rope->config, key, MAX_POSITIONS, positions, error) &&
           (*positions > 1 || error_set(error, "%s must be above 1", key));
}

// Without a factor, it is the ratio of the two lengths.
static bool read_extension(const struct rope *rope, struct error *error) {
    if (!read_original_positions(rope, error))
        return false;
    struct rotary_scaling *scaling = rope->scaling;
    scaling->factor = (float)rope->shape->max_positions / (float)scaling->original_positions;
    return read_optional(rope, "factor", &scaling->factor, error);
}

static bool read_linear(const struct rope *rope, struct error *error) {
    return settings_positive(rope->parameters, "factor", &rope->scaling->factor, error);
}

static bool read_llama3(const struct rope *rope, struct error *error) {
    const json_t *parameters = rope->parameters;
    struct rotary_scaling *scaling = rope->scaling;
    if (!read_linear(rope, error) || !read_original_positions(rope, error) ||
        !settings_real(parameters, "low_freq_factor", &scaling->low_frequency_factor, error) ||
        !settings_real(parameters, "high_freq_factor", &scaling->high_frequency_factor, error))
        return false;
    return scaling->high_frequency_factor > scaling->low_frequency_factor ||
           settings_refuse(parameters, "high_freq_factor", "and must exceed low_freq_factor",
                           error);
}

// The pair that goes round `turns` times within the original context.
static double pair_with_turns(const struct rope *rope, double turns) {
    return attention_rotary_size(rope->attention) *
           log(rope->scaling->original_positions / (2 * M_PI * turns)) /
           (2 * log((double)rope->attention->rotary_base));
}

static double yarn_amplitude(double factor, double weight) {
    return factor > 1 ? 1 + 0.1 * weight * log(factor) : 1;
}

static bool read_yarn(const struct rope *rope, struct error *error) {
    struct rotary_scaling *scaling = rope->scaling;
    float fast = 32, slow = 1, weight = 0, divisor_weight = 0;
    bool truncate = true;
    if (!read_extension(rope, error) || !read_optional(rope, "beta_fast", &fast, error) ||
        !read_optional(rope, "beta_slow", &slow, error) ||
        !read_optional(rope, "mscale", &weight, error) ||
        !read_optional(rope, "mscale_all_dim", &divisor_weight, error) ||
        !settings_flag(rope->parameters, "truncate", &truncate, error))
        return false;
    double start = pair_with_turns(rope, fast), end = pair_with_turns(rope, slow);
    scaling->ramp_start = (float)fmax(truncate ? floor(start) : start, 0);
    scaling->ramp_end =
        (float)fmin(truncate ? ceil(end) : end, attention_rotary_size(rope->attention) - 1);
    if (scaling->ramp_start == scaling->ramp_end)
        scaling->ramp_end += 0.001F;

    scaling->amplitude = (float)yarn_amplitude(scaling->factor, 1);
    if (weight > 0 && divisor_weight > 0)
        scaling->amplitude = (float)(yarn_amplitude(scaling->factor, weight) /
                                     yarn_amplitude(scaling->factor, divisor_weight));
    return read_optional(rope, "attention_factor", &scaling->amplitude, error);
}

static bool read_factors(const struct rope *rope, const char *key, float *factors,
                         struct error *error) {
    const json_t *list = json_object_get(rope->parameters, key);
    size_t pairs = attention_rotary_size(rope->attention) / 2;
    bool ok = json_array_size(list) == pairs;
    for (size_t i = 0; ok && i < pairs; i++) {
        factors[i] = (float)json_number_value(json_array_get(list, i));
        ok = factors[i] > 0;
    }
    return ok || error_set(error, "%s must be a list of %zu numbers above 0", key, pairs);
}

static bool read_longrope(const struct rope *rope, struct error *error) {
    struct rotary_scaling *scaling = rope->scaling;
    if (!read_extension(rope, error) ||
        !read_factors(rope, "short_factor", scaling->short_factors, error) ||
        !read_factors(rope, "long_factor", scaling->long_factors, error))
        return false;
    if (scaling->factor > 1)
        scaling->amplitude =
            (float)sqrt(1 + log((double)scaling->factor) / log(scaling->original_positions));
    return read_optional(rope, "attention_factor", &scaling->amplitude, error);
}

// Each key in a list of them has a space on both sides. For text alone, the three axes of M-RoPE
// have the same position, so its keys change nothing.
#define COMMON_KEYS                                                                            \
    " rope_type type rope_theta partial_rotary_factor factor original_max_position_embeddings" \
    " max_position_embeddings finetuned mrope_section mrope_interleaved "

static const struct rope_type {
    const char *name;
    bool (*read)(const struct rope *, struct error *);
    const char *keys; // unless NULL, any other is refused: other engines give some a meaning
} rope_types[] = {
    [ROPE_PLAIN] = {"default"},
    [ROPE_LINEAR] = {"linear", read_linear, COMMON_KEYS},
    [ROPE_LLAMA3] = {"llama3", read_llama3},
    [ROPE_YARN] = {"yarn", read_yarn,
                   COMMON_KEYS "attention_factor beta_fast beta_slow mscale mscale_all_dim "
                               "truncate "},
    [ROPE_LONG] = {"longrope", read_longrope,
                   COMMON_KEYS "attention_factor short_factor long_factor "},
};

#define GROWTH_KEY "llama_4_scaling_beta"

static bool check_keys(const struct rope *rope, const char *known, struct error *error) {
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)rope->parameters, key, value) {
        char *spaced = text_format(" %s ", key);
        bool used =
            strstr(known, spaced) || (rope->rules->query_growth && strcmp(key, GROWTH_KEY) == 0);
        free(spaced);
        if (!used && !json_is_null(value))
            return settings_refuse(rope->parameters, key, "which Baton does not implement", error);
    }
    return true;
}

static bool read_type(const struct rope *rope, struct error *error) {
    const char *key = json_object_get(rope->parameters, "rope_type") ? "rope_type" : "type";
    const json_t *value = json_object_get(rope->parameters, key);
    if (!value || json_is_null(value))
        return true;
    bool is_old_name = rope->rules->old_longrope_names &&
                       (settings_is_text(value, "su") || settings_is_text(value, "yarn"));
    for (enum rope_kind kind = 0; kind < COUNT_OF(rope_types); kind++) {
        const struct rope_type *type = &rope_types[kind];
        if (is_old_name ? kind != ROPE_LONG : !settings_is_text(value, type->name))
            continue;
        rope->scaling->kind = kind;
        return (!type->keys || check_keys(rope, type->keys, error)) &&
               (!type->read || type->read(rope, error));
    }
    settings_refuse(rope->parameters, key, "which Baton does not implement", error);
    return error_hint(error, "the rope types are default, linear, llama3, yarn and longrope");
}

static bool read_fraction(const struct rope *rope, struct error *error) {
    static const char key[] = "partial_rotary_factor";
    const json_t *settings = rope->config;
    if (json_is_number(json_object_get(rope->parameters, key)))
        settings = rope->parameters;
    const json_t *value = json_object_get(settings, key);
    double fraction = rope->rules->fraction > 0 ? rope->rules->fraction : 1;
    if (value && !json_is_null(value))
        fraction = json_number_value(value);
    if (fraction == 1)
        return true;
    if (rope->rules->fraction == 0)
        return settings_refuse(settings, key, "which this architecture does not have", error);
    int32_t head_size = rope->attention->head_size;
    int32_t size = fraction > 0 && fraction < 1 ? (int32_t)(head_size * fraction) : 0;
    if (size == 0 || size % 8)
        return error_set(error, "%s is %g of a head of %d, and Baton rotates only multiples of 8",
                         key, fraction, head_size);
    rope->attention->rotary_size = size;
    return true;
}

static bool read_query_growth(const struct rope *rope, struct error *error) {
    struct attention_shape *attention = rope->attention;
    if (!settings_real(rope->parameters, GROWTH_KEY, &attention->query_growth, error) ||
        !read_original_positions(rope, error))
        return false;
    attention->query_growth_period = rope->scaling->original_positions;
    return true;
}

// Leaves `parameters` NULL for a layer that has only a base.
static bool find_parameters(struct rope *rope, const char *layer_type, const char **key,
                            struct error *error) {
    static const struct requirement flat[] = {
        {"full_attention", "null"}, {"sliding_attention", "null"}, {0}};
    const json_t *scaling = json_object_get(rope->config, "rope_scaling");
    const json_t *parameters = json_object_get(rope->config, "rope_parameters");
    const struct rope_rules *rules = rope->rules;
    bool sliding = rules->sliding_base_key && strcmp(layer_type, "sliding_attention") == 0;
    bool scaled = json_object_size(scaling) && !sliding;
    *key = scaled ? "rope_scaling" : "rope_parameters";
    rope->parameters = scaled ? scaling : parameters;
    if (!rules->sliding_base_key)
        return settings_require(rope->parameters, flat, error);

    float *base = &rope->attention->rotary_base;
    const json_t *own = json_object_get(parameters, layer_type);
    if (!own && json_object_size(parameters))
        return error_set(error, "%s is missing", layer_type);
    if (scaled && !settings_has(scaling, "rope_type"))
        return error_set(error,
                         "rope_type is missing, and transformers 5 does not take type for it "
                         "in this architecture");
    rope->parameters = own;
    if (scaled) {
        rope->parameters = rope->merged = json_copy((json_t *)scaling);
        json_object_update_missing(rope->merged, (json_t *)own);
    }
    if (sliding)
        *base = rules->sliding_base;
    return (!sliding || settings_real(rope->config, rules->sliding_base_key, base, error)) &&
           settings_real(own, "rope_theta", base, error);
}

static bool check_object(const json_t *config, const char *key, struct error *error) {
    return !settings_has(config, key) || json_is_object(json_object_get(config, key)) ||
           settings_refuse(config, key, "and must be an object", error);
}

static bool read_rope(struct rope *rope, const char *layer_type, struct error *error) {
    const char *key;
    if (!find_parameters(rope, layer_type, &key, error) ||
        !settings_real(rope->parameters, "rope_theta", &rope->attention->rotary_base, error))
        return error_context(error, "%s", key);
    if (rope->attention->rotary_base <= 0)
        return error_set(error, "rope_theta must be above 0");
    if (!read_fraction(rope, error))
        return false;
    return (read_type(rope, error) &&
            (!rope->rules->query_growth || read_query_growth(rope, error))) ||
           error_context(error, "%s", key);
}

bool rope_read(const json_t *config, const struct model_shape *shape, const char *layer_type,
               struct attention_shape *attention, struct error *error) {
    struct rope rope = {.config = config,
                        .shape = shape,
                        .rules = &architecture_of(shape)->rope,
                        .attention = attention,
                        .scaling = &attention->rotary_scaling};
    bool ok = check_object(config, "rope_parameters", error) &&
              check_object(config, "rope_scaling", error) && read_rope(&rope, layer_type, error);
    json_decref(rope.merged);
    return ok;
}
