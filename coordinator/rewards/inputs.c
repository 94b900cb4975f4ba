// Describes samples to the rewards, and checks that rows have what those need.
#include "coordinator/rewards/inputs.h"

#include <math.h>
#include <string.h>

#include "common/base/number.h"
#include "coordinator/data/columns.h"

// verl's rows keep theirs under another name.
json_t *rewards_answer(const json_t *columns) {
    json_t *answer = json_object_get(columns, "answer");
    json_t *truth = json_object_get(json_object_get(columns, "reward_model"), "ground_truth");
    return truth && (!answer || json_is_null(answer)) ? truth : answer;
}

struct reward_context reward_context_new(const struct config *config) {
    return (struct reward_context){.config = config, .columns = json_array()};
}

static bool has_name(const json_t *names, const char *name) {
    for (size_t i = 0; i < json_array_size(names); i++)
        if (strcmp(json_string_value(json_array_get(names, i)), name) == 0)
            return true;
    return false;
}

void reward_context_add_columns(struct reward_context *context, const json_t *columns) {
    json_t *names = json_copy(context->columns), *value;
    const char *name;
    json_object_foreach((json_t *)columns, name, value) {
        if (!has_name(context->columns, name))
            json_array_append_new(names, json_string(name));
    }
    json_decref(context->columns);
    context->columns = names;
    context->has_answers |= rewards_answer(columns) != NULL;
}

void reward_context_free(struct reward_context *context) {
    json_decref(context->columns);
}

bool reward_check_column(const json_t *columns, const char *name, struct error *error) {
    bool means_answer = strcmp(name, "answer") == 0 || strcmp(name, "ground_truth") == 0 ||
                        strcmp(name, "labels") == 0;
    if (json_object_get(columns, name) || (means_answer && rewards_answer(columns)))
        return true;
    char *needed = text_format("\"%s\"", name);
    columns_missing(columns, needed, error);
    free(needed);
    return error_hint(error, "say which column that is: \"data\": {\"columns\": {\"%s\": ...}}",
                      name);
}

static json_t *string_of(struct buffer text) {
    json_t *string = json_stringn(text.bytes ? text.data : "", text.bytes);
    INVARIANT(string);
    return string;
}

// The fields of transformers' TrainerState that depend on the job.
static json_t *trainer_state(const struct reward_context *context) {
    const struct config *config = context->config;
    json_t *epochs = config->training.epochs == CONFIG_AUTO
                         ? NULL
                         : json_integer((json_int_t)ceil(config->training.epochs));
    return json_pack("{sI sI sf so* sI}", "global_step", (json_int_t)context->step, "max_steps",
                     (json_int_t)larger(config->training.steps, 0), "epoch", context->epoch,
                     "num_train_epochs", epochs, "logging_steps", (json_int_t)config->log.every);
}

// The ids cost more than all the rest.
static void add_for_python(const struct reward_context *context, const struct reward_input *input,
                           json_t *sample) {
    json_t *ids = json_array();
    for (size_t i = 0; i < input->completion_tokens; i++)
        json_array_append_new(ids, json_integer(input->completion_ids[i]));
    json_object_set_new(sample, "completion_ids", ids);
    json_object_set(sample, "columns", context->columns);
    json_object_set_new(sample, "trainer_state", trainer_state(context));
}

static bool has_python(const struct config_rewards *rewards) {
    for (size_t i = 0; i < rewards->count; i++)
        if (rewards->items[i].form == FORM_PYTHON)
            return true;
    return false;
}

json_t *reward_describe(const struct reward_context *context, const struct reward_input *input) {
    json_t *answer = rewards_answer(input->columns);
    json_t *label = answer || context->has_answers ? json_incref(answer) : json_string("");
    json_t *sample =
        json_pack("{sO so so so sI sO sO? so?}", "prompt", input->prompt, "completion",
                  string_of(input->completion), "full_prompt", string_of(input->full_prompt),
                  "full_completion", string_of(input->full_completion), "completion_tokens",
                  (json_int_t)input->completion_tokens, "row", input->columns, "answer", answer,
                  "label", label);
    INVARIANT(sample);
    json_object_update(sample, input->episode);
    if (has_python(&context->config->rewards) || config_has_episodes(context->config))
        add_for_python(context, input, sample);
    return sample;
}
