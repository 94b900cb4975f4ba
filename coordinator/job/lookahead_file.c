// The digest of the rows, and an object for each trajectory. The prompts come from the data, and
// the workers are left out, since the same job must write the same checkpoint.
#include "coordinator/job/lookahead_file.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <xxhash.h>

#include "common/base/file.h"
#include "coordinator/output/journal.h"

#define FILE_NAME "lookahead.json"
#define DIGEST_KEY "lookahead"

static json_t *digest_of(const char *data, size_t bytes) {
    return json_sprintf("%016" PRIx64, (uint64_t)XXH3_64bits(data, bytes));
}

static json_t *rows_digest(const struct trajectories *lookahead) {
    return json_sprintf("%016" PRIx64, dataset_counts(lookahead->dataset)->digest);
}

// Each trained span is [version, tokens, log-probs].
static json_t *spans_to_json(const struct trajectory *trajectory) {
    const struct sample *sample = &trajectory->sample;
    const float *logprob = trajectory->logprobs.items;
    json_t *spans = json_array();
    for (size_t i = 0; i < sample->spans.count; i++) {
        struct span span = sample->spans.items[i];
        if (!span.trained)
            continue;
        json_t *tokens = json_array(), *logprobs = json_array();
        for (int32_t at = span.start; at < span.end; at++) {
            json_array_append_new(tokens, json_integer(sample->tokens.items[at]));
            json_array_append_new(logprobs, journal_number(*logprob++));
        }
        json_array_append_new(spans,
                              json_pack("[Ioo]", (json_int_t)span.version, tokens, logprobs));
    }
    return spans;
}

bool lookahead_file_write(const char *folder, const struct trajectories *lookahead,
                          json_t *manifest, struct error *error) {
    if (!lookahead->count)
        return true;
    json_t *items = json_array();
    for (size_t i = 0; i < lookahead->count; i++) {
        const struct trajectory *trajectory = &lookahead->items[i];
        json_array_append_new(
            items, json_pack("{sI sI ss? so}", "example", (json_int_t)trajectory->example,
                             "sampling_key", (json_int_t)trajectory->sampling_key, "finish",
                             finish_name(trajectory->finish), "spans", spans_to_json(trajectory)));
    }
    json_t *whole = json_pack("{so so}", "rows", rows_digest(lookahead), "samples", items);
    // Nine digits give back every fp32 value exactly.
    char *text = json_dumps(whole, JSON_COMPACT | JSON_REAL_PRECISION(9));
    char *path = path_join(folder, FILE_NAME);
    json_object_set_new(manifest, DIGEST_KEY, digest_of(text, strlen(text)));
    bool ok = file_write(path, text, strlen(text), error);
    free(path);
    free(text);
    json_decref(whole);
    return ok;
}

bool lookahead_file_exists(const struct checkpoint *checkpoint) {
    return json_object_get(checkpoint->manifest, DIGEST_KEY) != NULL;
}

bool lookahead_file_verify(const struct checkpoint *checkpoint, struct error *error) {
    const json_t *expected = json_object_get(checkpoint->manifest, DIGEST_KEY);
    if (!expected)
        return true;
    char *path = path_join(checkpoint->folder, FILE_NAME);
    struct buffer text = {0};
    bool ok = file_read(path, SIZE_MAX, &text, error);
    json_t *digest = digest_of(text.data, text.bytes);
    ok = ok && (json_equal(digest, expected) || error_set(error, "%s has changed", path));
    json_decref(digest);
    buffer_free(&text);
    free(path);
    return ok;
}

static void read_span(const json_t *span, struct trajectory *trajectory) {
    const json_t *tokens = json_array_get(span, 1), *logprobs = json_array_get(span, 2);
    size_t count = json_array_size(tokens);
    struct draw *draws = NEW(struct draw, count);
    for (size_t i = 0; i < count; i++) {
        const json_t *logprob = json_array_get(logprobs, i);
        draws[i] = (struct draw){(int32_t)json_integer_value(json_array_get(tokens, i)),
                                 json_is_number(logprob) ? (float)json_number_value(logprob) : NAN};
    }
    trajectory_extend(
        trajectory, &(struct sample_event){.draws = draws,
                                           .worker = NONE,
                                           .draw_count = (int32_t)count,
                                           .version = json_integer_value(json_array_get(span, 0))});
    free(draws);
}

static void read_trajectory(const json_t *item, struct trajectory *trajectory) {
    const json_t *spans = json_object_get(item, "spans");
    for (size_t i = 0; i < json_array_size(spans); i++)
        read_span(json_array_get(spans, i), trajectory);

    const char *finish = json_string_value(json_object_get(item, "finish"));
    if (finish)
        trajectory->finish =
            strcmp(finish, finish_name(FINISH_STOP)) == 0 ? FINISH_STOP : FINISH_LENGTH;
}

static bool read_samples(const json_t *items, struct trajectories *lookahead, struct error *error) {
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *item = json_array_get(items, i);
        if (i == lookahead->count &&
            !trajectories_add(lookahead, json_integer_value(json_object_get(item, "example")),
                              json_integer_value(json_object_get(item, "sampling_key")), error))
            return false;
        read_trajectory(item, &lookahead->items[i]);
    }
    return true;
}

bool lookahead_file_read(const char *folder, struct trajectories *lookahead, struct error *error) {
    if (!folder_has(folder, FILE_NAME))
        return true;
    char *path = path_join(folder, FILE_NAME);
    json_t *whole = file_read_json(path, SIZE_MAX, 0, error), *rows = rows_digest(lookahead);
    bool ok = whole != NULL;
    if (ok && json_equal(json_object_get(whole, "rows"), rows))
        ok = read_samples(json_object_get(whole, "samples"), lookahead, error);
    json_decref(rows);
    json_decref(whole);
    free(path);
    return ok;
}
