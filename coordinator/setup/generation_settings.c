// The keys of transformers' GenerationConfig that change which tokens are drawn.
#include "coordinator/setup/generation_settings.h"

#include "common/weights/settings.h"

static const struct setting {
    const char *key;
    const char *neutral;  // JSON values that change nothing, as does null
    const char *own_key;  // in the job's "generation", which overrides it; may be NULL
    bool set_by_trainers; // TRL always overrides it in training, so only `generate` names it
} settings[] = {
    {"temperature", "1, 1.0", "temperature", true},
    {"top_p", "1, 1.0", "top_p", true},
    {"top_k", "0", "top_k", true},
    {"min_p", "0, 0.0", "min_p", true},
    {"repetition_penalty", "1, 1.0", NULL, true},
    {"stop_strings", "[]", "stop", false},
    {"num_beams", "1", NULL, false},
    {"min_length", "0", NULL, false},
    {"min_new_tokens", "0", NULL, false},
    {"top_h", "null", NULL, false},
    {"typical_p", "1, 1.0", NULL, false},
    {"epsilon_cutoff", "0, 0.0", NULL, false},
    {"eta_cutoff", "0, 0.0", NULL, false},
    {"penalty_alpha", "0, 0.0", NULL, false},
    {"dola_layers", "null", NULL, false},
    {"guidance_scale", "1, 1.0", NULL, false},
    {"encoder_repetition_penalty", "1, 1.0", NULL, false},
    {"no_repeat_ngram_size", "0", NULL, false},
    {"encoder_no_repeat_ngram_size", "0", NULL, false},
    {"bad_words_ids", "[]", NULL, false},
    {"force_words_ids", "[]", NULL, false},
    {"suppress_tokens", "[]", NULL, false},
    {"begin_suppress_tokens", "[]", NULL, false},
    {"sequence_bias", "[], {}", NULL, false},
    {"forced_bos_token_id", "null", NULL, false},
    {"forced_eos_token_id", "null", NULL, false},
    {"exponential_decay_length_penalty", "null", NULL, false},
    {"token_healing", "false", NULL, false},
    {"watermarking_config", "null", NULL, false},
};

static bool is_unused(const struct setting *setting, const struct config *config,
                      const json_t *generation) {
    const json_t *given = json_object_get(config->given, "generation");
    const struct requirement neutral[] = {{setting->key, setting->neutral}, {0}};
    return !(setting->set_by_trainers && task_trains(config->task)) &&
           !(setting->own_key && json_object_get(given, setting->own_key)) &&
           !settings_require(generation, neutral, &(struct error){0});
}

void generation_settings_check(const struct model_search *search, const json_t *generation) {
    struct buffer keys = {0};
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        if (is_unused(&settings[i], search->config, generation))
            buffer_printf(&keys, "%s%s", keys.bytes ? ", " : "", settings[i].key);
    if (keys.bytes)
        models_warn(search,
                    "model: its generation_config.json sets %s, which the job does not use; "
                    "sampling follows the job's \"generation\" alone",
                    keys.data);
    buffer_free(&keys);
}
