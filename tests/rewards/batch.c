// Runs rewards as the coordinator's event loop does.
#include "tests/rewards/batch.h"

#include <poll.h>

static const char *text_of(const json_t *sample, const char *key) {
    const char *text = json_string_value(json_object_get(sample, key));
    return text ? text : "";
}

static json_t *member_or(const json_t *sample, const char *key, json_t *otherwise) {
    json_t *member = json_object_get(sample, key);
    if (!member)
        return otherwise;
    json_decref(otherwise);
    return json_incref(member);
}

void batch_submit(struct rewards *rewards, int64_t slot, const json_t *sample) {
    const json_t *list = json_object_get(sample, "completion_ids");
    int32_t *ids = NEW(int32_t, json_array_size(list));
    for (size_t i = 0; i < json_array_size(list); i++)
        ids[i] = (int32_t)json_integer_value(json_array_get(list, i));
    struct reward_input input = {
        .row = 100 + slot,
        .columns = member_or(sample, "row", json_object()),
        .prompt = member_or(sample, "prompt", json_string("")),
        .completion_ids = ids,
        .completion_tokens = json_array_size(list),
    };
    buffer_printf(&input.completion, "%s", text_of(sample, "completion"));
    buffer_printf(&input.full_prompt, "<s>%s", text_of(sample, "prompt"));
    buffer_printf(&input.full_completion, "%s</s>", input.completion.data);
    rewards_submit(rewards, slot, &input);
    json_decref(input.columns);
    json_decref(input.prompt);
    buffer_free(&input.completion);
    buffer_free(&input.full_prompt);
    buffer_free(&input.full_completion);
    free(ids);
}

bool batch_wait(struct rewards *rewards, struct error *error) {
    enum rewards_state state;
    do {
        if (poll(&(struct pollfd){rewards_descriptor(rewards), POLLIN, 0}, 1, 600 * 1000) == 0)
            return error_set(error, "the descriptor never became readable");
        state = rewards_poll(rewards, error);
    } while (state == REWARDS_WAITING);
    return state == REWARDS_DONE;
}

bool batch_run(struct rewards *rewards, const json_t *samples, int64_t group_size,
               struct error *error) {
    json_t *columns = json_object();
    for (size_t i = 0; i < json_array_size(samples); i++)
        json_object_update_missing(columns, json_object_get(json_array_get(samples, i), "row"));
    bool has_columns = rewards_check_row(rewards, columns, error);
    json_decref(columns);
    if (!has_columns)
        return false;
    rewards_set_epoch(rewards, 1.75);
    rewards_begin(rewards, 7, (int64_t)json_array_size(samples), group_size);
    for (size_t i = json_array_size(samples); i-- > 0;)
        batch_submit(rewards, (int64_t)i, json_array_get(samples, i));
    return batch_wait(rewards, error);
}
