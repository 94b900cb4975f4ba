// A job's data: every row read, checked and tokenized once, then fetched by number.
//
// Rows and tokens live in an unlinked file under TMPDIR (else /var/tmp), so memory holds only an
// index. An open data set never changes, and any number of threads may read it.
#pragma once

#include <jansson.h>

#include "coordinator/config/config.h"
#include "coordinator/data/mixture.h"
#include "coordinator/data/sample.h"
#include "coordinator/text/tokenizer.h"

struct dataset_request {
    const struct config *config; // task, seed and data.*; its paths are local files or globs
    const struct tokenizer
        *tokenizer;     // NULL for `score` with no model: sample_count is 0, and samples[0] empty
    int32_t vocabulary; // the model's embedding rows: every token id must be below it
    int32_t max_prompt_tokens; // as resolved; for RL and generate
    int32_t max_tokens;        // as resolved; for the other tasks and data.pretrain
    // For a job that was begun before rows were checked against their rendering: a part of a row
    // that cannot reach the model is a warning, not an error, so that the job can go on.
    bool lenient;
    // Optional, and called every few hundred rows. `total` is 0 while the files are being read.
    // Returning false abandons the work with an error.
    bool (*progress)(void *context, const char *key, int64_t done, int64_t total);
    void *context;
};

struct dataset_counts {
    int64_t kept;            // examples; at least 1
    int64_t dropped;         // too long
    int64_t empty;           // left out for having no text
    int64_t truncated;       // among the kept
    int64_t identical_pairs; // among the kept: chosen and rejected have the same tokens
    int64_t samples;         // of all kept rows
    int64_t tokens;          // of all kept samples
    int32_t longest_prompt;  // in tokens before the first trained one
    int32_t longest_sample;  // in tokens
    uint64_t digest;         // of the kept rows and their tokens, but not of the files' names
    uint64_t rows_digest;    // of the chosen rows as read, kept or not, apart from any tokens
    // Rows with more than plain text in plain roles. With none, every release gives the same
    // `digest` for the same rows.
    int64_t elaborate;
};

struct dataset;

struct eval_set {
    const char *name; // NULL unless data.eval names its sets
    char *key;        // for messages: data.eval, or data.eval.NAME
    struct dataset *dataset;
};

struct datasets {
    struct dataset *train;
    ARRAY(struct eval_set) evals; // from data.eval or data.eval_fraction
    struct dataset *pretrain;     // from data.pretrain, with the samples of an sft job, or NULL
    json_t *warnings;             // strings for the user: what rows say that the job does not use
};

// Fails if data.train is not given, or a path or glob of any key matches no local file.
bool datasets_find(const struct config *config, struct error *error);

// Checks that the local files are there, and that each key's first row has the task's columns. It
// needs no model, so these faults need not wait for one to be downloaded.
bool datasets_precheck(const struct config *config, struct error *error);

// Every fault in the data is found here. After a failure there is nothing to close. The
// tokenizer, and what the configuration points to, must outlive the data sets.
bool datasets_open(const struct dataset_request *request, struct datasets *datasets,
                   struct error *error);
void datasets_close(struct datasets *datasets);

const struct dataset_counts *dataset_counts(const struct dataset *dataset);

// One object for all the kept rows: each column that any has, with its first value that is not
// null.
const json_t *dataset_columns(const struct dataset *dataset);

// Those of a mixture that is trained on. Any other data set has none.
const struct mixture_part *dataset_parts(const struct dataset *dataset, size_t *count);

// The example at `position` of `epoch`; both count from 0, and position < kept. It depends on
// nothing but these and the seed, so a cursor is all that resuming needs. File order when
// data.shuffle is off, for generate and score, and in the eval set.
int64_t dataset_order(const struct dataset *dataset, int64_t epoch, int64_t position);

// A row as the task needs it:
//   RL, generate   one sample of one untrained span: the prompt
//   sft            one sample, with at least one trained token; several where the chat template
//                  drops a turn's reasoning once others follow it
//   reward, dpo    chosen, then rejected: the prompt untrained, the rest trained
//   score          one sample: the prompt untrained, the completion trained; a text is all trained
struct example {
    int64_t row; // from 0, in file order, counting the rows that were left out
    int sample_count;
    struct sample *samples;
    size_t capacity;
};

// Examples [0, kept) are in file order. Fails only if the disk does.
bool dataset_example(const struct dataset *dataset, int64_t index, struct example *example,
                     struct error *error);
void example_free(struct example *example);

// An example as text, for rewards and for samples.jsonl. Truncation does not touch it.
struct example_text {
    json_t *columns; // an object: the row's own columns, and those that data.columns names
    // Messages if the prompt went through the chat template, data.system included, else a string:
    // decoded for `prompt_ids`, empty for a row that is only a text.
    json_t *prompt;
    json_t *completion; // a string in `score`, else NULL
};

bool dataset_text(const struct dataset *dataset, int64_t index, struct example_text *text,
                  struct error *error);
void example_text_free(struct example_text *text);

// What a reward model with this tokenizer sees of `completion` after an example_text's `prompt`:
// the tokens that the `reward` task would train it on, the end token last. Past `max_tokens` the
// prompt loses its start and the completion its end. Messages meet a tokenizer that has no chat
// template as their contents, joined by blank lines. The caller frees the sample.
bool dataset_reward_sample(const struct tokenizer *tokenizer, const json_t *prompt,
                           const char *completion, size_t completion_bytes, int32_t max_tokens,
                           struct sample *sample, struct error *error);
