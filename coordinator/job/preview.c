// Decodes samples, and marks their trained tokens.
#include "coordinator/job/preview.h"

#include <stdio.h>

#include "common/base/number.h"
#include "common/base/text.h"
#include "common/terminal/terminal.h"
#include "coordinator/output/synopsis.h"
#include "coordinator/setup/setup.h"

#define MARK_OPEN "⟦"
#define MARK_CLOSE "⟧"
#define MARGIN "│ " // before each line of a sample, so that none can pass for a heading

// Appends text in which nothing acts as a control code or passes for a mark.
static void append_text(struct buffer *page, const char *text, size_t bytes, const char *line_end) {
    for (size_t start = 0, end; start < bytes; start = end) {
        char character[5] = {text[start]};
        for (end = start + 1; end < bytes && end - start < 4 && text_continues(text[end]); end++)
            character[end - start] = text[end];
        if (character[0] == '\0')
            buffer_printf(page, "\\x00");
        else if (character[0] == '\n')
            buffer_printf(page, "%s", line_end);
        else if (strcmp(character, MARK_OPEN) == 0)
            buffer_printf(page, "\\u27e6");
        else if (strcmp(character, MARK_CLOSE) == 0)
            buffer_printf(page, "\\u27e7");
        else
            terminal_escape(page, character, false);
    }
}

// The byte of `whole` at which a token starts. Spans cannot be decoded apart: a decoder may strip a
// text's first space, and a character may lie across two tokens.
static size_t token_start(const struct tokenizer *tokenizer, const struct sample *sample,
                          int32_t token, const struct buffer *whole) {
    struct buffer before = {0};
    tokenizer_decode(tokenizer, sample->tokens.items, token, DECODE_KEEP_SPECIAL, &before);
    size_t at = 0;
    while (at < before.bytes && at < whole->bytes && before.data[at] == whole->data[at])
        at++;
    while (at > 0 && text_continues(whole->data[at]))
        at--;
    buffer_free(&before);
    return at;
}

static void append_sample(struct buffer *page, const struct tokenizer *tokenizer,
                          const struct sample *sample) {
    const char *no_colour = getenv("NO_COLOR");
    bool coloured = terminal_is_live(stdout) && !(no_colour && no_colour[0]);
    struct buffer whole = {0};
    tokenizer_decode(tokenizer, sample->tokens.items, sample->tokens.count, DECODE_KEEP_SPECIAL,
                     &whole);
    size_t done = 0;
    buffer_printf(page, MARGIN);
    for (size_t i = 0; i < sample->spans.count; i++) {
        struct span span = sample->spans.items[i];
        if (!span.trained || span_first_trained(span) == span.end)
            continue;
        size_t start =
            larger(done, token_start(tokenizer, sample, span_first_trained(span), &whole));
        size_t end = larger(start, token_start(tokenizer, sample, span.end, &whole));
        append_text(page, whole.data + done, start - done, "\n" MARGIN);
        buffer_printf(page, "%s" MARK_OPEN, coloured ? "\033[32m" : "");
        append_text(page, whole.data + start, end - start,
                    coloured ? "\033[m\n" MARGIN "\033[32m" : "\n" MARGIN);
        buffer_printf(page, MARK_CLOSE "%s", coloured ? "\033[m" : "");
        done = end;
    }
    append_text(page, whole.data + done, whole.bytes - done, "\n" MARGIN);
    buffer_printf(page, "\n");
    buffer_free(&whole);
}

static void append_heading(struct buffer *page, enum task task, const struct example *example,
                           int index) {
    const struct sample *sample = &example->samples[index];
    buffer_printf(page, "\nrow %lld", (long long)example->row);
    if (task == TASK_REWARD || task == TASK_DPO)
        buffer_printf(page, ", %s", index ? "rejected" : "chosen");
    else if (example->sample_count > 1)
        buffer_printf(page, ", sample %d of %d", index + 1, example->sample_count);
    buffer_printf(page, ": %s tokens", phrase_count((int64_t)sample->tokens.count).text);
    if (sample_trained_tokens(sample))
        buffer_printf(page, ", %s " MARK_OPEN "%s" MARK_CLOSE,
                      phrase_count(sample_trained_tokens(sample)).text,
                      task == TASK_SCORE    ? "scored"
                      : task == TASK_REWARD ? "after the prompt"
                                            : "trained");
    buffer_printf(page, "\n");
}

static bool print_row(const struct setup *setup, int64_t index, struct error *error) {
    struct example example;
    if (!dataset_example(setup->data.train, index, &example, error))
        return false;
    struct buffer page = {0};
    for (int i = 0; i < example.sample_count; i++) {
        append_heading(&page, setup->config.task, &example, i);
        append_sample(&page, setup->models.tokenizer, &example.samples[i]);
    }
    fwrite(page.data, 1, page.bytes, stdout);
    buffer_free(&page);
    example_free(&example);
    return true;
}

static bool print_rows(const struct setup *setup, int64_t first, int64_t count,
                       struct error *error) {
    for (int64_t i = 0; i < count; i++)
        if (!print_row(setup, first + i, error))
            return false;
    return true;
}

// Of a mixture, the first rows of each part.
static bool print_first_rows(const struct setup *setup, int64_t rows, struct error *error) {
    size_t count;
    const struct mixture_part *parts = dataset_parts(setup->data.train, &count);
    if (!count)
        return print_rows(setup, 0, smaller(rows, dataset_counts(setup->data.train)->kept), error);
    int64_t first = 0;
    for (size_t i = 0; i < count; first += parts[i++].rows) {
        printf("\ndata.train.%zu: an epoch draws %s from its %s\n", i,
               phrase_count(parts[i].draws).text, phrase_count(parts[i].rows).text);
        if (!print_rows(setup, first, smaller(rows, parts[i].rows), error))
            return false;
    }
    return true;
}

// NULL if there are rows to show.
static const char *why_no_rows(const struct setup *setup) {
    if (setup->config.task == TASK_EXPORT)
        return "the job has no rows";
    if (!setup->data.train)
        return "an earlier job writes its rows";
    return setup->models.tokenizer ? NULL : "only the rewards read the rows, as there is no model";
}

static void print_counts(const struct datasets *data) {
    json_t *synopsis = json_array();
    synopsis_add_data(synopsis, data);
    for (size_t i = 0; i < json_array_size(synopsis); i++) {
        const json_t *row = json_array_get(synopsis, i);
        printf("%-10s %s\n", json_string_value(json_array_get(row, 0)),
               json_string_value(json_array_get(row, 1)));
    }
    json_decref(synopsis);
}

bool preview_print(const struct config_jobs *jobs, size_t index, int64_t rows,
                   struct error *error) {
    struct setup *setup = setup_open(jobs, index, SETUP_TO_PREVIEW, error);
    if (!setup)
        return false;
    if (setup->config.name)
        printf("%s%-10s %s\n", index ? "\n" : "", "job", setup->config.name);
    print_counts(&setup->data);
    const char *reason = why_no_rows(setup);
    if (reason)
        printf("nothing to show: %s\n", reason);
    bool ok = reason || print_first_rows(setup, rows, error);
    fflush(stdout); // the warnings come last, where they are seen
    if (config_has_episodes(&setup->config))
        terminal_line("warning: these prompts lack what tools, an environment or an agent add; "
                      "samples.jsonl has them whole");
    for (size_t i = 0; i < json_array_size(setup->warnings); i++)
        terminal_line("warning: %s", json_string_value(json_array_get(setup->warnings, i)));
    setup_close(setup);
    return ok;
}
