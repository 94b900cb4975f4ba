// A test's own small job. JSON here is written with ' for ".
#pragma once

#include "tests/data/job.h"
#include "tests/support/support.h"

// Tokenizers of single bytes and a few merges. The end token is <|end|>, which starts texts too in
// the second. The third is the first with a chat template.
enum trial_tokenizer { PLAIN, WITH_START, WITH_TEMPLATE };

struct trial {
    const char *task;
    const char *rows;     // written to `file`, unless NULL
    const char *settings; // more keys of `data`
    enum trial_tokenizer tokenizer;
    const char *file;     // rows.jsonl if NULL
    const char *template; // in place of the third tokenizer's, as it is
};

const char *requoted(const char *text);

// NULL on failure. The job lasts until the next call.
const struct job *trial_open(struct trial trial, struct error *error);

// A line for each example, with " / " between the samples of a pair.
const char *shown(const struct job *job, const struct dataset *dataset);

void trial_expect_text(const char *expected, struct trial trial);
void trial_expect_error(const char *text, struct trial trial);

// `text` is part of the only warning, or NULL for none.
void trial_expect_warning(const char *text, struct trial trial);

#define assert_warns(text, ...) trial_expect_warning(text, (struct trial){__VA_ARGS__})
#define assert_shows(expected, ...) trial_expect_text(expected, (struct trial){__VA_ARGS__})
#define assert_trial_refused(text, ...) trial_expect_error(text, (struct trial){__VA_ARGS__})
