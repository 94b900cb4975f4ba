// Translates between `struct lora` and PEFT's module names and options.
#include "common/weights/adapter.h"

#include <math.h>
#include <string.h>

#include "common/base/file.h"
#include "common/base/text.h"

static const struct requirement requirements[] = {
    {"peft_type", "\"LORA\""},
    {"bias", "\"none\""},
    {"lora_bias", "false"},
    {"use_dora", "false"},
    {"use_qalora", "false"},
    {"layers_to_transform", "null, []"},
    {"layer_replication", "null, []"},
    {"megatron_config", "{}"},
    {"alora_invocation_tokens", "null"},
    {"use_bdlora", "null"},
    {"arrow_config", "null"},
    {"kasa_config", "null"},
    {"monteclora_config", "null"},
    // The other ways to start an adapter change the base weights too.
    {"init_lora_weights", "true, false, \"gaussian\", \"eva\", \"orthogonal\""},
    {0},
};

static const struct requirement one_rank[] = {{"rank_pattern", "{}"}, {"alpha_pattern", "{}"}, {0}};

// As in PEFT, a name is the end of a module's dotted path. One expert's modules count, since their
// names stand for the parameters of all.
static bool is_named(const struct module *module, const char *name) {
    size_t whole = strlen(module->name), end = strlen(name);
    return (module_takes_adapter(module) || module->kind == MODULE_EACH_EXPERT) && end <= whole &&
           strcmp(module->name + whole - end, name) == 0 &&
           (end == whole || module->name[whole - end - 1] == '.');
}

static int count_named(const struct model_shape *shape, const char *name) {
    int count = 0;
    for (const struct module *module = architecture_of(shape)->modules; module->name; module++)
        count += is_named(module, name);
    return count;
}

// The last part of the module's path, unless another module shares it.
static const char *short_name(const struct model_shape *shape, const struct module *module) {
    const char *dot = strrchr(module->name, '.');
    return dot && count_named(shape, dot + 1) == 1 ? dot + 1 : module->name;
}

// Those that some layer of the model has, with this name or, if that is NULL, taking an adapter.
static module_set find_modules(const struct model_shape *shape, const char *name) {
    const struct module *modules = architecture_of(shape)->modules;
    struct layout base = layout_of_base(shape, DTYPE_FP32);
    module_set found = 0;
    for (int32_t m = 0; modules[m].name; m++)
        for (int32_t type = 0; type < shape->type_count; type++)
            if (base.types[type].tensors[modules[m].tensor].rows &&
                (name ? is_named(&modules[m], name) : module_takes_adapter(&modules[m])))
                found |= module_bit(m);
    return found;
}

static bool refuse_target(const struct model_shape *shape, const char *name, struct error *error) {
    const struct module *modules = architecture_of(shape)->modules;
    module_set targets = find_modules(shape, NULL);
    struct buffer known = {0};
    for (int32_t m = 0; modules[m].name; m++)
        if (targets & module_bit(m))
            buffer_printf(&known, "%s%s", known.bytes ? ", " : "", short_name(shape, &modules[m]));
    error_set(error, "the layers of a %s model have no linear module named \"%s\"",
              architecture_name(shape), name);
    if (text_ends_with(name, "gate") && count_named(shape, "experts.down_proj"))
        error_set(error, "the LoRA targets name \"%s\", and " NO_ROUTER_ADAPTERS, name);
    error_hint(error, "the LoRA targets are %s", known.data);
    buffer_free(&known);
    return false;
}

// Adds the parameter at `index` if the modules of one expert that make it up are chosen.
static bool choose_experts(const struct module *modules, int32_t index, module_set *chosen,
                           struct error *error) {
    module_set parts = 0;
    for (int32_t m = 0; modules[m].name; m++)
        if (modules[m].kind == MODULE_EACH_EXPERT && modules[m].tensor == modules[index].tensor)
            parts |= module_bit(m);
    if ((*chosen & parts) == parts)
        *chosen |= module_bit(index);
    if (*chosen & module_bit(index) || !(*chosen & parts))
        return true;
    error_set(error, "the LoRA targets name half of %s, which takes one adapter",
              modules[index].name);
    return error_hint(error, "name both gate_proj and up_proj, or neither");
}

bool lora_resolve(const struct model_shape *shape, int32_t rank, float alpha,
                  const char *const *names, size_t name_count, struct lora *lora,
                  struct error *error) {
    if (rank < 1 || rank > MAX_LORA_RANK)
        return error_set(error, "the LoRA rank is %d, and Baton takes 1 to %d", rank,
                         MAX_LORA_RANK);
    module_set chosen = name_count ? 0 : find_modules(shape, NULL);
    for (size_t i = 0; i < name_count; i++) {
        module_set named = find_modules(shape, strcmp(names[i], "all-linear") ? names[i] : NULL);
        if (!named)
            return refuse_target(shape, names[i], error);
        chosen |= named;
    }
    *lora = (struct lora){.rank = rank, .alpha = alpha};
    const struct module *modules = architecture_of(shape)->modules;
    for (int32_t m = 0; modules[m].name; m++) {
        if (modules[m].kind == MODULE_STACKED_EXPERTS &&
            !choose_experts(modules, m, &chosen, error))
            return false;
        if (chosen & module_bit(m) && module_takes_adapter(&modules[m]))
            lora->targets[lora->target_count++] = module_target(&modules[m]);
    }
    return true;
}

bool adapter_double_rank(struct lora *lora, struct error *error) {
    lora->rank *= 2;
    lora->alpha *= 2;
    return lora->rank <= MAX_LORA_RANK ||
           error_set(error, "gate_up_proj has the rank %d, and Baton takes 1 to %d", lora->rank,
                     MAX_LORA_RANK);
}

// PEFT writes such patterns when it turns the targets gate_proj and up_proj into the experts' one.
static bool doubles_fused(const json_t *config, const char *key, float usual) {
    const json_t *pattern = json_object_get(config, key);
    return json_object_size(pattern) == 1 &&
           (float)json_number_value(json_object_get(pattern, ".*\\.gate_up_proj")) == 2 * usual;
}

static bool read_options(const json_t *config, struct lora *lora, struct adapter_form *form,
                         struct error *error) {
    *lora = (struct lora){.rank = 8, .alpha = 8};
    bool rank_stabilised = false;
    if (!settings_require(config, requirements, error) ||
        !settings_size(config, "r", MAX_LORA_RANK, &lora->rank, error) ||
        !settings_real(config, "lora_alpha", &lora->alpha, error) ||
        !settings_flag(config, "use_rslora", &rank_stabilised, error))
        return false;
    if (lora->rank == 0)
        return settings_refuse(config, "r", "and must be above 0", error);
    *form = (struct adapter_form){.rank = lora->rank};
    if (rank_stabilised) // its scale is alpha / sqrt(rank)
        lora->alpha *= sqrtf((float)lora->rank);
    else if (doubles_fused(config, "rank_pattern", (float)lora->rank) &&
             doubles_fused(config, "alpha_pattern", lora->alpha))
        return adapter_double_rank(lora, error);
    return settings_require(config, one_rank, error) ||
           error_hint(error,
                      "Baton gives all modules one scale: merge the adapter with PEFT first");
}

bool adapter_read_config(const char *folder, struct lora *lora, struct adapter_form *form,
                         struct error *error) {
    char *path = path_join(folder, "adapter_config.json");
    json_t *config = settings_read(path, error);
    bool ok =
        config && (read_options(config, lora, form, error) || error_context(error, "%s", path));
    json_decref(config);
    free(path);
    return ok;
}

// Names alone would also match modules of a vision tower, and those of the language model without
// its wrapper, for which PEFT finds no tensors and only warns. Takes over `names`.
static json_t *pattern_of_targets(json_t *names) {
    struct buffer pattern = {0};
    buffer_printf(&pattern, "model\\.language_model\\.layers\\..*\\.(");
    for (size_t i = 0; i < json_array_size(names); i++)
        buffer_printf(&pattern, "%s%s", i ? "|" : "", json_string_value(json_array_get(names, i)));
    buffer_printf(&pattern, ")");
    json_t *text = json_string(pattern.data);
    buffer_free(&pattern);
    json_decref(names);
    return text;
}

// PEFT takes no pattern here, so a wrapper's are named in full.
static void add_parameter(json_t *parameters, const struct model_shape *shape, const char *name) {
    if (!shape->wrapper)
        json_array_append_new(parameters, json_string(name));
    for (int32_t layer = 0; shape->wrapper && layer < shape->layers; layer++)
        json_array_append_new(parameters, json_sprintf(WRAPPED_PREFIX "layers.%d.%s", layer, name));
}

// AutoModelForCausalLM loads some wrappers without their wrapping, and others not at all. With no
// task, PEFT's automatic classes load the class that auto_mapping names.
static void name_base_class(json_t *config, const struct model_shape *shape) {
    bool scalar = shape->head == HEAD_SCALAR;
    if (scalar || !shape->wrapper)
        json_object_set_new(config, "task_type", json_string(scalar ? "SEQ_CLS" : "CAUSAL_LM"));
    else
        json_object_set_new(config, "auto_mapping",
                            json_pack("{ss ss+}", "parent_library", "transformers",
                                      "base_model_class", wrapper_of(shape)->class_name,
                                      "ForConditionalGeneration"));
}

bool adapter_write_config(const char *folder, const struct model_shape *shape,
                          const struct lora *lora, const char *base_model,
                          const json_t *saved_modules, struct error *error) {
    json_t *targets = json_array(), *parameters = json_array();
    bool transposed = false, scalar = shape->head == HEAD_SCALAR;
    for (int32_t i = 0; i < lora->target_count; i++) {
        const struct module *module = module_of_target(shape, &lora->targets[i]);
        if (module->kind == MODULE_STACKED_EXPERTS)
            add_parameter(parameters, shape, module->name);
        else
            json_array_append_new(targets, json_string(short_name(shape, module)));
        transposed |= module->order == ORDER_TRANSPOSED;
    }
    bool whole = lora->alpha == floorf(lora->alpha) && fabsf(lora->alpha) < 1e9F;

    json_t *config = json_pack("{ss ss sf sb}", "peft_type", "LORA", "bias", "none", "lora_dropout",
                               0.0, "inference_mode", true);
    name_base_class(config, shape);
    json_object_set_new(config, "r", json_integer(lora->rank));
    json_object_set_new(config, "lora_alpha",
                        whole ? json_integer((json_int_t)lora->alpha) : json_real(lora->alpha));
    bool by_pattern = shape->wrapper && json_array_size(targets);
    json_object_set_new(config, "target_modules",
                        by_pattern ? pattern_of_targets(targets) : targets);
    if (json_array_size(parameters))
        json_object_set(config, "target_parameters", parameters);
    json_decref(parameters);
    json_object_set_new(config, "fan_in_fan_out", json_boolean(transposed));
    json_t *saved = scalar ? json_pack("[s]", "score") : json_array();
    json_array_extend(saved, (json_t *)saved_modules);
    if (json_array_size(saved))
        json_object_set(config, "modules_to_save", saved);
    json_decref(saved);
    if (base_model)
        json_object_set_new(config, "base_model_name_or_path", json_string(base_model));

    char *path = path_join(folder, "adapter_config.json");
    bool ok = file_write_json(path, config, error);
    free(path);
    json_decref(config);
    return ok;
}
