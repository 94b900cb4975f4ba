// Opens the data of a job as the coordinator does, and shows it as text.
#include "tests/data/job.h"

static int32_t limit_or(int64_t limit, int32_t usual) {
    return limit == CONFIG_AUTO ? usual : (int32_t)limit;
}

bool job_open(const char *path, struct job *job, struct error *error) {
    *job = (struct job){0};
    if (!config_load(path, NULL, 0, &job->jobs, error))
        return false;
    const struct config *config = job->jobs.items;
    struct tokenizer_overrides overrides = {.chat_template = config->model.chat_template};
    if (config->model.path &&
        !(job->tokenizer = tokenizer_open(config->model.path, &overrides, error)))
        return false;
    return job_open_data(job, error);
}

bool job_open_data(struct job *job, struct error *error) {
    const struct config *config = job->jobs.items;
    datasets_close(&job->data);
    struct dataset_request request = {
        .config = config,
        .lenient = job->lenient,
        .tokenizer = job->tokenizer,
        .vocabulary = job->tokenizer ? tokenizer_size(job->tokenizer) : 0,
        .max_prompt_tokens = limit_or(config->data.max_prompt_tokens, DEFAULT_PROMPT_TOKENS),
        .max_tokens = limit_or(config->data.max_tokens, DEFAULT_ROW_TOKENS),
    };
    return datasets_open(&request, &job->data, error);
}

void job_close(struct job *job) {
    datasets_close(&job->data);
    tokenizer_close(job->tokenizer);
    if (job->jobs.count)
        config_jobs_free(&job->jobs);
    *job = (struct job){0};
}

void show_sample(const struct tokenizer *tokenizer, const struct sample *sample,
                 struct buffer *text) {
    for (size_t i = 0; i < sample->spans.count; i++) {
        struct span span = sample->spans.items[i];
        buffer_append(text, "[", span.trained);
        tokenizer_decode(tokenizer, sample->tokens.items + span.start, span.end - span.start,
                         DECODE_KEEP_SPECIAL, text);
        buffer_append(text, "]", span.trained);
    }
}
