// The inside of a data set, shared by the code that builds one and the code that reads it.
#pragma once

#include "coordinator/data/dataset.h"
#include "coordinator/data/row.h"
#include "coordinator/data/spool.h"

// How the columns of rows from `first_row` on are made ready. Only a mixture has more than one.
struct column_rules {
    int64_t first_row;
    const json_t *renames;
    struct jinja_template *prompt_template; // may be NULL
};

// The rows of one key of run.json. A held-out set shares them with the training set.
struct corpus {
    struct spool spool; // each row's JSON, then each example's tokens
    const struct tokenizer *tokenizer;
    ARRAY(struct column_rules) parts;
    struct row_rules rules;
    int users;
};

struct entry {
    int64_t row;
    struct extent json, tokens;
};

struct dataset {
    struct corpus *corpus;
    ARRAY(struct entry) entries;
    struct dataset_counts counts;
    json_t *columns;
    ARRAY(struct mixture_part) parts;
    bool shuffled;
    uint64_t order_key;
};

struct dataset *dataset_new(struct corpus *corpus);

// Parses a row and finds its parts. Returns its columns; the caller frees `row` either way.
json_t *corpus_read_row(const struct corpus *corpus, int64_t number, const char *json, size_t bytes,
                        struct row *row, struct error *error);

// Returns a new, empty sample, which may move when another is added.
struct sample *example_add_sample(struct example *example);

// The record from which dataset_example restores the samples.
void example_pack(const struct example *example, struct buffer *record);
