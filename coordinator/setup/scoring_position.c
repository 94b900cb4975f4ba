// Learns from one short conversation how a template ends, and keeps a model's record.
#include "coordinator/setup/scoring_position.h"

#include <string.h>

#include "common/base/file.h"
#include "common/checkpoint/checkpoint.h"
#include "common/weights/settings.h"
#include "coordinator/data/dataset.h"
#include "coordinator/text/chat.h"

static const char *const names[] = {
    [SCORE_AT_END_TOKEN] = "end_token", [SCORE_AT_LAST_TOKEN] = "last_token"};

bool score_at_read(const struct store *top, enum config_score_at *score_at, struct error *error) {
    const char *folder = top->adapter_folder[0] ? top->adapter_folder : top->folder;
    *score_at = checkpoint_is_in(folder) ? SCORE_AT_END_TOKEN : SCORE_AT_AUTO;
    if (!folder_has(folder, SCORE_AT_FILE))
        return true;
    char *path = path_join(folder, SCORE_AT_FILE);
    json_t *record = settings_read(path, error);
    const char *name = json_string_value(json_object_get(record, "score_at"));
    for (enum config_score_at i = 0; name && i < COUNT_OF(names); i++)
        if (strcmp(name, names[i]) == 0)
            *score_at = i;
    bool ok = record != NULL;
    if (name && *score_at == SCORE_AT_AUTO) {
        settings_refuse(record, "score_at", "and must be \"end_token\" or \"last_token\"", error);
        ok = error_context(error, "%s", path);
    }
    json_decref(record);
    free(path);
    return ok;
}

bool score_at_write(const char *folder, enum config_score_at score_at, struct error *error) {
    if (score_at == SCORE_AT_AUTO)
        return true;
    char *path = path_join(folder, SCORE_AT_FILE);
    json_t *record = json_pack("{ss}", "score_at", names[score_at]);
    bool ok = file_write_json(path, record, error);
    json_decref(record);
    free(path);
    return ok;
}

// A template that cannot render this is refused by the first row that needs it.
static void learn_ending(struct scoring_position *position, const struct tokenizer *tokenizer) {
    static const char answer[] = "Yes";
    json_t *prompt = json_pack("[{ss ss}]", "role", "user", "content", "Is it?");
    json_t *whole =
        json_pack("[O {ss ss}]", json_array_get(prompt, 0), "role", "assistant", "content", answer);
    struct sample ours = {0};
    struct chat_encoding theirs = {0};
    struct error ignored;
    if (chat_has_template(tokenizer) &&
        dataset_reward_sample(tokenizer, prompt, answer, strlen(answer), INT32_MAX, &ours,
                              &ignored) &&
        chat_encode(tokenizer, &(struct chat_request){.messages = whole}, &theirs, &ignored)) {
        size_t common = 0;
        while (common < ours.tokens.count && common < theirs.ids.count &&
               ours.tokens.items[common] == theirs.ids.items[common])
            common++;
        position->surplus = (int32_t)(ours.tokens.count - common);
        for (size_t i = common; i < theirs.ids.count; i++)
            ARRAY_PUSH(&position->ending, theirs.ids.items[i]);
    }
    chat_encoding_free(&theirs);
    sample_free(&ours);
    json_decref(whole);
    json_decref(prompt);
}

static bool read_padding(const char *folder, int32_t *padding, struct error *error) {
    char *path = path_join(folder, "config.json");
    json_t *config = settings_read(path, error);
    const json_t *token = json_object_get(settings_of_text_model(config), "pad_token_id");
    *padding = json_is_integer(token) ? (int32_t)json_integer_value(token) : TOKEN_NONE;
    bool ok = config != NULL;
    json_decref(config);
    free(path);
    return ok;
}

static const char *reason_to_differ(const struct scoring_position *position,
                                    const struct config *config,
                                    const struct tokenizer *tokenizer) {
    if ((position->surplus || position->ending.count) && config->data.chat != SWITCH_OFF)
        return "its chat template does not stop at the end token";
    if (position->padding != TOKEN_NONE && position->padding == tokenizer_end_token(tokenizer))
        return "its end token is also its pad token";
    return NULL;
}

bool scoring_position_choose(struct scoring_position *position, const struct model_search *search,
                             const struct model_spec *spec, const struct model_files *files,
                             const struct tokenizer *tokenizer, struct error *error) {
    *position = (struct scoring_position){0};
    enum config_score_at score_at = spec->model.score_at;
    if (score_at == SCORE_AT_AUTO && files->pending)
        return true;
    if ((score_at == SCORE_AT_AUTO && !score_at_read(&files->top, &score_at, error)) ||
        !read_padding(files->top.folder, &position->padding, error))
        return false;
    if (score_at == SCORE_AT_END_TOKEN)
        return true;
    learn_ending(position, tokenizer);
    position->at_last_token = score_at == SCORE_AT_LAST_TOKEN;
    const char *reason = reason_to_differ(position, search->config, tokenizer);
    if (score_at == SCORE_AT_AUTO && reason)
        models_warn(search,
                    "%s does not record where its score is read, and %s. The end token is used: "
                    "set %s.score_at to \"last_token\" if TRL or transformers trained it, or else "
                    "to \"end_token\"",
                    spec->key, reason, spec->key);
    return true;
}

void scoring_position_free(struct scoring_position *position) {
    ARRAY_FREE(&position->ending);
}

bool scoring_position_sample(const struct scoring_position *position,
                             const struct tokenizer *tokenizer, const json_t *prompt,
                             const struct buffer *completion, int32_t max_tokens,
                             struct sample *sample, struct error *error) {
    bool has_ending = position->at_last_token && json_is_array(prompt);
    size_t ending = has_ending ? position->ending.count : 0;
    int32_t room = max_tokens > (int32_t)ending ? max_tokens - (int32_t)ending : max_tokens;
    if (!dataset_reward_sample(tokenizer, prompt, completion->data, completion->bytes, room, sample,
                               error))
        return false;
    if (!position->at_last_token)
        return true;
    ARRAY(int32_t) tokens = {0};
    size_t surplus = has_ending ? (size_t)position->surplus : 0;
    for (size_t i = 0; i == 0 || i + surplus < sample->tokens.count; i++)
        ARRAY_PUSH(&tokens, sample->tokens.items[i]);
    for (size_t i = 0; i < ending && tokens.count < (size_t)max_tokens; i++)
        ARRAY_PUSH(&tokens, position->ending.items[i]);
    while (tokens.count > 1 && tokens.items[tokens.count - 1] == position->padding)
        tokens.count--;
    sample_free(sample);
    *sample = (struct sample){0};
    sample_append(sample, tokens.items, tokens.count, false, VERSION_NONE);
    ARRAY_FREE(&tokens);
    return true;
}
