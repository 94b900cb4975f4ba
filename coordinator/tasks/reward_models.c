// Takes the policy's ids as they are, or else tokenizes the text again.
#include "coordinator/tasks/reward_models.h"

#include "common/base/number.h"

bool reward_model_input(const struct setup *setup, const struct reward_model *model,
                        const struct trajectory *trajectory, bool evaluates, struct sample *input,
                        struct error *error) {
    const struct job *job = &setup->job;
    int32_t positions = job->stores[job->models[model->model].base].shape.max_positions;
    int32_t limit =
        (int32_t)smaller(setup_positions(setup, evaluates), positions ? positions : INT32_MAX);
    if (!model->same_tokens) {
        struct buffer text = {0};
        trajectory_text(trajectory, setup->models.tokenizer, &text);
        bool ok = scoring_position_sample(&model->position, model->tokenizer,
                                          trajectory->text.prompt, &text, limit, input, error);
        buffer_free(&text);
        return ok || error_context(error, "row %lld", (long long)trajectory->row);
    }
    const int32_t *tokens = trajectory->sample.tokens.items;
    int64_t count = trajectory_prompt(trajectory).count + trajectory_completion(trajectory).count;
    int32_t end = tokenizer_end_token(model->tokenizer);
    bool add_end = end != TOKEN_NONE && tokens[count - 1] != end;
    int64_t lost = larger(0, count + add_end - limit);
    sample_append(input, tokens + lost, count - lost, false, VERSION_NONE);
    sample_append(input, &end, add_end, false, VERSION_NONE);
    return true;
}
