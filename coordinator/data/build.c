// Opens a job's data sets: copies the files' rows to a spool, chooses among them, and has those
// prepared on all cores. The result does not depend on the number of cores.
#include <inttypes.h>
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>

#include "coordinator/data/columns.h"
#include "coordinator/data/notices.h"
#include "coordinator/data/prepare.h"
#include "coordinator/data/prompt_template.h"
#include "coordinator/data/shuffle.h"
#include "coordinator/data/source.h"
#include "coordinator/text/chat.h"

enum { BLOCK_ROWS = 512, BLOCK_BYTES = 16 << 20, MAX_THREADS = 16 };

// What one key of run.json asks for.
struct recipe {
    const char *key;
    const struct config_part *parts; // one, unless it is a mixture
    size_t part_count;
    struct row_rules rules;
    double slice[2], held_out_fraction;
    int64_t limit;
    bool shuffled, weighted;
};

struct found_row {
    int64_t row, place;
    const char *path;
    size_t part;
    struct extent json;
};

struct builder {
    const struct dataset_request *request;
    const struct recipe *recipe;
    struct corpus *corpus;
    struct dataset *main, *held_out;
    struct source_paths paths;
    ARRAY(struct found_row) rows;
    int64_t held_out_rows;
    struct error first_too_long;
    json_t *notices; // their tally
};

static uint64_t split_key(const struct builder *builder, uint64_t purpose) {
    return random_bits(random_bits(builder->request->config->seed, RANDOM_SPLIT), purpose);
}

static bool report(const struct builder *builder, int64_t done, int64_t total,
                   struct error *error) {
    const struct dataset_request *request = builder->request;
    return !request->progress ||
           request->progress(request->context, builder->recipe->key, done, total) ||
           error_set(error, "%s: reading was interrupted", builder->recipe->key);
}

// A wrong column name should not wait for the rest of a large file.
static bool check_first_row(struct builder *builder, const struct found_row *first,
                            const char *json, struct error *error) {
    struct row row;
    json_t *columns =
        corpus_read_row(builder->corpus, first->row, json, first->json.bytes, &row, error);
    bool ok = columns || source_blame(first->path, first->place, error);
    json_decref(columns);
    row_free(&row);
    return ok;
}

static bool take_row(struct source *source, const char *json, size_t bytes, int64_t place,
                     struct error *error) {
    struct builder *builder = source->context;
    const struct recipe *recipe = builder->recipe;
    size_t part = builder->corpus->parts.count - 1;
    struct found_row found = {(int64_t)builder->rows.count, place, source->path, part, {0}};
    int64_t in_part = found.row - builder->corpus->parts.items[part].first_row;
    if (!spool_append(&builder->corpus->spool, json, bytes, &found.json, error) ||
        (in_part == 0 && !check_first_row(builder, &found, json, error)))
        return false;
    ARRAY_PUSH(&builder->rows, found);
    // A slice is a share of all the rows, so it needs them counted to the end.
    source->satisfied =
        in_part + 1 == recipe->limit && recipe->slice[0] == 0 && recipe->slice[1] == 1;
    return found.row % BLOCK_ROWS != 0 || report(builder, found.row, 0, error);
}

static bool read_part(struct builder *builder, const struct config_part *part,
                      struct error *error) {
    const struct recipe *recipe = builder->recipe;
    size_t first_path = builder->paths.count;
    struct column_rules rules = {.first_row = (int64_t)builder->rows.count,
                                 .renames = part->columns};
    if (!prompt_template_parse(part->prompt_template, &rules.prompt_template, error))
        return false;
    ARRAY_PUSH(&builder->corpus->parts, rules);
    for (size_t i = 0; i < part->path.count; i++)
        if (!source_find(part->path.items[i], part->split, &builder->paths, error))
            return error_context(error, "%s", recipe->key);
    json_t *known = columns_known(rules.renames, rules.prompt_template);
    struct source source = {.known_columns = known, .take = take_row, .context = builder};
    bool ok = true;
    for (size_t i = first_path; ok && !source.satisfied && i < builder->paths.count; i++) {
        source.path = builder->paths.items[i];
        ok = source_read(&source, error);
    }
    json_decref(known);
    if (ok && (int64_t)builder->rows.count == rules.first_row) {
        error_set(error, "%s: %s has no rows", recipe->key, source.path);
        return error_hint(error, "check that it is the right file, and was written to its end");
    }
    return ok && spool_flush(&builder->corpus->spool, error);
}

static bool read_files(struct builder *builder, struct error *error) {
    for (size_t i = 0; i < builder->recipe->part_count; i++)
        if (!read_part(builder, &builder->recipe->parts[i], error))
            return false;
    return true;
}

// The choice depends on the seed and the number of rows alone, so the slices of a pipeline's jobs
// never overlap, whatever each job drops.
static bool choose_rows(struct builder *builder, struct error *error) {
    const struct recipe *recipe = builder->recipe;
    int64_t total = (int64_t)builder->rows.count, chosen = 0;
    int64_t first = llround(recipe->slice[0] * total), end = llround(recipe->slice[1] * total);
    int64_t *chosen_in_part = NEW(int64_t, recipe->part_count);
    for (int64_t row = 0; row < total; row++) {
        int64_t position = shuffle_index(split_key(builder, 0), total, row);
        if (position >= first && position < end &&
            chosen_in_part[builder->rows.items[row].part]++ < recipe->limit)
            builder->rows.items[chosen++] = builder->rows.items[row];
    }
    free(chosen_in_part);
    builder->rows.count = chosen;
    if (recipe->held_out_fraction > 0) {
        builder->held_out_rows = larger(1, llround(recipe->held_out_fraction * chosen));
        builder->held_out = dataset_new(builder->corpus);
    }
    if (chosen > builder->held_out_rows)
        return true;
    error_set(error, "%s: %s leaves none of its %" PRId64 " rows", recipe->key,
              chosen ? "data.eval_fraction" : "data.slice", chosen ? chosen : total);
    return error_hint(error, "give more rows, or change the share");
}

struct block {
    const struct builder *builder;
    size_t first, count;
    atomic_size_t next;
    struct prepared rows[BLOCK_ROWS];
};

static void *prepare_some(void *argument) {
    struct block *block = argument;
    const struct builder *builder = block->builder;
    for (size_t i; (i = atomic_fetch_add(&block->next, 1)) < block->count;) {
        const struct found_row *found = &builder->rows.items[block->first + i];
        prepare_row(builder->request, builder->corpus, found->row, found->json, &block->rows[i]);
    }
    return NULL;
}

static void prepare_block(struct block *block) {
    cpu_set_t cores;
    int wanted = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : MAX_THREADS;
    pthread_t helpers[MAX_THREADS];
    int started = 0;
    block->next = 0;
    while (started + 1 < smaller(wanted, MAX_THREADS) &&
           pthread_create(&helpers[started], NULL, prepare_some, block) == 0)
        started++;
    prepare_some(block);
    while (started > 0)
        pthread_join(helpers[--started], NULL);
}

static void add_counts(struct dataset_counts *sum, const struct dataset_counts *row) {
    sum->kept += row->kept;
    sum->truncated += row->truncated;
    sum->identical_pairs += row->identical_pairs;
    sum->samples += row->samples;
    sum->tokens += row->tokens;
    sum->longest_prompt = (int32_t)larger(sum->longest_prompt, row->longest_prompt);
    sum->longest_sample = (int32_t)larger(sum->longest_sample, row->longest_sample);
    sum->digest = random_bits(sum->digest, row->digest);
}

static void add_columns(json_t *all, json_t *row) {
    const char *name;
    json_t *value;
    json_object_foreach(row, name, value) {
        if (!columns_get(all, name))
            json_object_set(all, name, value);
    }
}

static bool file_row(struct builder *builder, int64_t index, const struct prepared *prepared,
                     struct error *error) {
    const struct found_row *found = &builder->rows.items[index];
    int64_t position = shuffle_index(split_key(builder, 1), (int64_t)builder->rows.count, index);
    struct dataset *dataset = position < builder->held_out_rows ? builder->held_out : builder->main;
    struct dataset_counts *counts = &dataset->counts;
    counts->rows_digest = random_bits(counts->rows_digest, prepared->counts.rows_digest);
    counts->elaborate += prepared->counts.elaborate;
    if (prepared->outcome == ROW_KEPT) {
        notices_count(builder->notices, prepared->notices, found->path, found->place);
        struct entry entry = {.row = found->row, .json = found->json};
        if (!spool_append(&builder->corpus->spool, prepared->record.data, prepared->record.bytes,
                          &entry.tokens, error))
            return false;
        ARRAY_PUSH(&dataset->entries, entry);
        if (dataset->parts.count)
            dataset->parts.items[found->part].rows++;
        add_columns(dataset->columns, prepared->columns);
        add_counts(counts, &prepared->counts);
        return true;
    }
    if (prepared->outcome == ROW_EMPTY) {
        counts->empty++;
        return true;
    }
    *error = prepared->error;
    source_blame(found->path, found->place, error);
    if (prepared->outcome == ROW_FAILED ||
        builder->request->config->data.too_long == CONFIG_TOO_LONG_ERROR)
        return false;
    if (!builder->first_too_long.message[0])
        builder->first_too_long = *error;
    counts->dropped++;
    return true;
}

static bool prepare_rows(struct builder *builder, struct error *error) {
    struct block *block = NEW(struct block, 1);
    block->builder = builder;
    size_t total = builder->rows.count;
    bool ok = true;
    for (; ok && block->first < total; block->first += block->count) {
        block->count = 0;
        for (int64_t bytes = 0; bytes < BLOCK_BYTES && block->count < BLOCK_ROWS &&
                                block->first + block->count < total;)
            bytes += builder->rows.items[block->first + block->count++].json.bytes;
        prepare_block(block);
        for (size_t i = 0; i < block->count; i++) {
            ok = ok && file_row(builder, (int64_t)(block->first + i), &block->rows[i], error);
            buffer_free(&block->rows[i].record);
            json_decref(block->rows[i].notices);
            json_decref(block->rows[i].columns);
        }
        ok = ok && report(builder, (int64_t)(block->first + block->count), (int64_t)total, error);
    }
    free(block);
    return ok && spool_flush(&builder->corpus->spool, error);
}

static bool check_losses(const struct builder *builder, struct error *error) {
    const struct dataset *main = builder->main, *held_out = builder->held_out;
    int64_t dropped = main->counts.dropped + (held_out ? held_out->counts.dropped : 0);
    bool none_left = main->counts.kept == 0 || (held_out && held_out->counts.kept == 0);
    bool too_many = builder->request->config->data.too_long == CONFIG_TOO_LONG_AUTO &&
                    dropped * 10 > (int64_t)builder->rows.count;
    if (!none_left && !too_many)
        return true;
    const char *which = main->counts.kept ? " for data.eval_fraction" : "";
    if (dropped == 0)
        return error_set(error, "%s: all rows%s are empty", builder->recipe->key, which);
    *error = builder->first_too_long;
    if (!too_many)
        error_hint(error, "raise the limit, or set data.too_long to \"truncate\"");
    return error_context(error, "%s: %" PRId64 " of %zu rows are too long, which %s%s; the first",
                         builder->recipe->key, dropped, builder->rows.count,
                         too_many ? "is over a tenth" : "leaves none", too_many ? "" : which);
}

// The shares are in the digests, since other shares are another experiment.
static bool share_epoch(struct dataset *dataset, struct error *error) {
    for (size_t i = 0; i < dataset->parts.count; i++) {
        if (dataset->parts.items[i].rows == 0) {
            error_set(error,
                      "data.train.%zu has no rows left: all are too long, empty, held out or "
                      "outside data.slice",
                      i);
            return error_hint(error, "raise the limit on tokens, give it more rows, or remove it");
        }
    }
    mixture_share_draws(dataset->parts.items, dataset->parts.count);
    for (size_t i = 0; i < dataset->parts.count; i++) {
        uint64_t share = random_bits(dataset->parts.items[i].rows, dataset->parts.items[i].draws);
        dataset->counts.digest = random_bits(dataset->counts.digest, share);
        dataset->counts.rows_digest = random_bits(dataset->counts.rows_digest, share);
    }
    return true;
}

// Leaves what it has made in `main` and `held_out`, even on failure.
static bool build(const struct dataset_request *request, const struct recipe *recipe,
                  struct dataset **main, struct dataset **held_out, json_t *warnings,
                  struct error *error) {
    if (recipe->parts[0].path.count == 0)
        return true;
    struct corpus *corpus = NEW(struct corpus, 1);
    *corpus = (struct corpus){.tokenizer = request->tokenizer, .rules = recipe->rules};
    struct builder builder = {request, recipe, corpus, .main = dataset_new(corpus),
                              .notices = json_object()};
    builder.main->shuffled = recipe->shuffled;
    builder.main->order_key = random_bits(request->config->seed, RANDOM_ORDER);
    for (size_t i = 0; recipe->weighted && i < recipe->part_count; i++)
        ARRAY_PUSH(&builder.main->parts, (struct mixture_part){.weight = recipe->parts[i].weight});
    bool ok = spool_open(&corpus->spool, error) &&

              read_files(&builder, error) && choose_rows(&builder, error) &&
              prepare_rows(&builder, error) && check_losses(&builder, error) &&
              share_epoch(builder.main, error);
    *main = builder.main;
    if (held_out)
        *held_out = builder.held_out;
    notices_describe(builder.notices, recipe->key, warnings);
    json_decref(builder.notices);
    source_paths_free(&builder.paths);
    ARRAY_FREE(&builder.rows);
    return ok;
}

static bool build_evals(const struct dataset_request *request, struct recipe recipe,
                        struct datasets *datasets, struct error *error) {
    const struct config_data *data = &request->config->data;
    bool ok = true;
    for (size_t i = 0; ok && i < config_eval_count(data); i++) {
        struct config_part part = config_eval_part(data, i);
        struct eval_set set = {part.name, config_eval_key(&part), NULL};
        recipe.key = set.key;
        recipe.parts = &part;
        ok = build(request, &recipe, &set.dataset, NULL, datasets->warnings, error);
        ARRAY_PUSH(&datasets->evals, set);
    }
    return ok;
}

bool datasets_open(const struct dataset_request *request, struct datasets *datasets,
                   struct error *error) {
    const struct config_data *data = &request->config->data;
    enum task task = request->config->task;
    INVARIANT(request->tokenizer || task == TASK_SCORE);
    bool has_template = request->tokenizer && chat_has_template(request->tokenizer);
    struct recipe eval = {
        .part_count = 1,
        .rules = {row_use_of(task),
                  data->chat == SWITCH_AUTO && !has_template ? SWITCH_OFF : data->chat,
                  data->system, request->lenient,
                  .has_episodes = config_has_episodes(request->config)},
        .slice = {0, 1},
        .limit = CONFIG_ALL,
    };

    struct recipe train = eval;
    train.key = "data.train";
    train.part_count = larger(data->mixture.count, 1);
    struct config_part *parts = NEW(struct config_part, train.part_count);
    for (size_t i = 0; i < train.part_count; i++)
        parts[i] = config_train_part(data, i);
    train.parts = parts;
    memcpy(train.slice, data->slice, sizeof train.slice);
    train.limit = data->limit;
    train.held_out_fraction = data->eval.count ? 0 : data->eval_fraction;
    train.shuffled = data->shuffle && task_trains(task);
    train.weighted = train.shuffled && data->mixture.count;

    struct recipe pretrain = eval;
    pretrain.key = "data.pretrain";
    pretrain.parts = &(struct config_part){.path = data->pretrain, .split = "train"};
    pretrain.rules =
        (struct row_rules){.use = USE_SFT, .chat = eval.rules.chat, .lenient = request->lenient};
    pretrain.shuffled = data->shuffle;

    *datasets = (struct datasets){.warnings = json_array()};
    struct dataset *held_out = NULL;
    bool ok = build(request, &train, &datasets->train, &held_out, datasets->warnings, error);
    if (held_out)
        ARRAY_PUSH(&datasets->evals, (struct eval_set){NULL, text_copy("data.eval"), held_out});
    ok = ok && build_evals(request, eval, datasets, error) &&
         build(request, &pretrain, &datasets->pretrain, NULL, datasets->warnings, error);
    free(parts);
    if (!ok)
        datasets_close(datasets);
    return ok;
}
