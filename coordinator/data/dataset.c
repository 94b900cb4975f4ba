// Fetches the examples of an open data set.
#include "coordinator/data/dataset.h"

#include "coordinator/data/columns.h"
#include "coordinator/data/messages.h"
#include "coordinator/data/parts.h"
#include "coordinator/data/prompt_template.h"
#include "coordinator/data/shuffle.h"
#include "coordinator/data/source.h"

struct dataset *dataset_new(struct corpus *corpus) {
    struct dataset *dataset = NEW(struct dataset, 1);
    dataset->corpus = corpus;
    dataset->columns = json_object();
    corpus->users++;
    return dataset;
}

// The last one closes the corpus.
static void dataset_close(struct dataset *dataset) {
    if (!dataset)
        return;
    if (--dataset->corpus->users == 0) {
        spool_close(&dataset->corpus->spool);
        for (size_t i = 0; i < dataset->corpus->parts.count; i++)
            jinja_free(dataset->corpus->parts.items[i].prompt_template);
        ARRAY_FREE(&dataset->corpus->parts);
        free(dataset->corpus);
    }
    ARRAY_FREE(&dataset->entries);
    ARRAY_FREE(&dataset->parts);
    json_decref(dataset->columns);
    free(dataset);
}

void datasets_close(struct datasets *datasets) {
    dataset_close(datasets->train);
    for (size_t i = 0; i < datasets->evals.count; i++) {
        dataset_close(datasets->evals.items[i].dataset);
        free(datasets->evals.items[i].key);
    }
    ARRAY_FREE(&datasets->evals);
    dataset_close(datasets->pretrain);
    json_decref(datasets->warnings);
    *datasets = (struct datasets){0};
}

const struct dataset_counts *dataset_counts(const struct dataset *dataset) {
    return &dataset->counts;
}

const json_t *dataset_columns(const struct dataset *dataset) {
    return dataset->columns;
}

const struct mixture_part *dataset_parts(const struct dataset *dataset, size_t *count) {
    *count = dataset->parts.count;
    return dataset->parts.items;
}

int64_t dataset_order(const struct dataset *dataset, int64_t epoch, int64_t position) {
    INVARIANT(position >= 0 && position < dataset->counts.kept);
    if (!dataset->shuffled)
        return position;
    int64_t index =
        shuffle_index(random_bits(dataset->order_key, epoch), dataset->counts.kept, position);
    if (!dataset->parts.count)
        return index;
    uint64_t parts_key = random_bits(dataset->order_key, UINT64_MAX); // no epoch's
    return mixture_example(dataset->parts.items, parts_key, epoch, index);
}

// A record is 32-bit words: the number of samples, then for each its number of spans, then for each
// of those its length, whether it is trained, and its tokens.
static void pack_word(struct buffer *record, size_t value) {
    int32_t word = (int32_t)value;
    buffer_append(record, &word, sizeof word);
}

void example_pack(const struct example *example, struct buffer *record) {
    pack_word(record, example->sample_count);
    for (int i = 0; i < example->sample_count; i++) {
        const struct sample *sample = &example->samples[i];
        pack_word(record, sample->spans.count);
        for (size_t j = 0; j < sample->spans.count; j++) {
            struct span span = sample->spans.items[j];
            pack_word(record, span.end - span.start);
            pack_word(record, span.trained);
            buffer_append(record, sample->tokens.items + span.start,
                          (span.end - span.start) * sizeof(int32_t));
        }
    }
}

static const struct entry *entry_at(const struct dataset *dataset, int64_t index) {
    INVARIANT(index >= 0 && index < dataset->counts.kept);
    return &dataset->entries.items[index];
}

bool dataset_example(const struct dataset *dataset, int64_t index, struct example *example,
                     struct error *error) {
    const struct entry *entry = entry_at(dataset, index);
    *example = (struct example){.row = entry->row};
    char *record = spool_read(&dataset->corpus->spool, entry->tokens, error);
    if (!record)
        return false;
    const int32_t *word = (const int32_t *)record;
    for (int32_t samples = *word++; samples > 0; samples--) {
        struct sample *sample = example_add_sample(example);
        for (int32_t spans = *word++; spans > 0; spans--) {
            sample_append(sample, word + 2, word[0], word[1], VERSION_NONE);
            word += 2 + word[0];
        }
    }
    if (!example->samples)
        example->samples = NEW(struct sample, 1);
    free(record);
    return true;
}

struct sample *example_add_sample(struct example *example) {
    example->samples = memory_grow(example->samples, &example->capacity, example->sample_count + 1,
                                   sizeof(struct sample));
    struct sample *sample = &example->samples[example->sample_count++];
    *sample = (struct sample){0};
    return sample;
}

void example_free(struct example *example) {
    for (int i = 0; i < example->sample_count; i++)
        sample_free(&example->samples[i]);
    free(example->samples);
    *example = (struct example){0};
}

// verl's "reward_model" may be the text of its JSON, which stays so for the user's own functions.
static void add_spelled_answer(json_t *columns) {
    const json_t *given = json_object_get(columns, "reward_model");
    if (!json_is_string(given) || columns_get(columns, "answer"))
        return;
    json_t *decoded = structure_read(given);
    json_object_set(columns, "answer", json_object_get(decoded, "ground_truth"));
    json_decref(decoded);
}

json_t *corpus_read_row(const struct corpus *corpus, int64_t number, const char *json, size_t bytes,
                        struct row *row, struct error *error) {
    *row = (struct row){0};
    const struct column_rules *part = &corpus->parts.items[corpus->parts.count - 1];
    while (part->first_row > number)
        part--;
    struct row_rules rules = corpus->rules;
    rules.templated = part->prompt_template != NULL;
    json_t *columns = source_parse(json, bytes, error);
    if (columns && columns_rename(columns, part->renames, error) &&
        prompt_template_apply(part->prompt_template, columns, error) &&
        row_read(columns, &rules, row, error)) {
        add_spelled_answer(columns);
        return columns;
    }
    json_decref(columns);
    return NULL;
}

static json_t *decode_ids(const struct tokenizer *tokenizer, const json_t *ids) {
    int32_t *tokens = NEW(int32_t, json_array_size(ids));
    for (size_t i = 0; i < json_array_size(ids); i++)
        tokens[i] = (int32_t)json_number_value(json_array_get(ids, i));
    struct buffer text = {0};
    tokenizer_decode(tokenizer, tokens, json_array_size(ids), DECODE_SKIP_SPECIAL, &text);
    json_t *string = json_stringn(text.data, text.bytes);
    buffer_free(&text);
    free(tokens);
    return string;
}

bool dataset_text(const struct dataset *dataset, int64_t index, struct example_text *text,
                  struct error *error) {
    const struct corpus *corpus = dataset->corpus;
    const struct entry *entry = entry_at(dataset, index);
    char *json = spool_read(&corpus->spool, entry->json, error);
    struct row row = {0};
    *text = (struct example_text){0};
    text->columns =
        json ? corpus_read_row(corpus, entry->row, json, entry->json.bytes, &row, error) : NULL;
    if (text->columns) {
        text->prompt = row.prompt_ids ? decode_ids(corpus->tokenizer, row.prompt_ids)
                                      : json_incref(row.prompt);
        if (corpus->rules.use == USE_SCORE)
            text->completion = row_plain_text(row.completions[0]);
    }
    row_free(&row);
    free(json);
    return text->columns != NULL;
}

void example_text_free(struct example_text *text) {
    json_decref(text->columns);
    json_decref(text->prompt);
    json_decref(text->completion);
    *text = (struct example_text){0};
}
