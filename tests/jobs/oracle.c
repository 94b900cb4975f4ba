// Compares what a job wrote with what PyTorch computed, or with another job.
#include "tests/jobs/oracle.h"

#include <math.h>

#include "common/base/file.h"
#include "common/base/random.h"

enum { SKETCH_SIZE = 8 };

static json_t *stored_part(const char *stored, const char *key) {
    struct error error;
    const char *path = source_path(formatted("tests/fixtures/jobs/cases/%s.json", stored));
    json_t *whole = kept_json(file_read_json(path, SIZE_MAX, 0, &error));
    assert_ok(whole);
    return json_object_get(whole, key);
}

struct job *oracle_job(const char *stored, const char *name) {
    return job_from_json(name, stored_part(stored, "config"));
}

static const char *shown(const json_t *value) {
    return value ? kept(json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(9))) : "missing";
}

static bool is_near(const json_t *expected, const json_t *actual, const char *key) {
    if (json_is_array(expected)) {
        bool near = json_array_size(expected) == json_array_size(actual);
        for (size_t i = 0; near && i < json_array_size(expected); i++)
            near = is_near(json_array_get(expected, i), json_array_get(actual, i), key);
        return near;
    }
    if (!json_is_number(expected) || !json_is_number(actual))
        return json_equal(expected, actual);
    double right = json_number_value(expected), scale = fmax(1, fabs(right));
    if (strcmp(key, "logprobs") == 0)
        scale = 1;
    else if (strcmp(key, "grad_norm") == 0 || strcmp(key, "learning_rate") == 0)
        scale = right;
    return fabs(json_number_value(actual) - right) <= ROUNDING * scale;
}

static void assert_lines_match(const struct job *job, const char *stored, const char *kind) {
    const json_t *expected = stored_part(stored, kind), *actual = job_lines(job, kind);
    size_t count = json_array_size(expected);
    cr_assert(count == 0 || json_array_size(actual) == count, "%s/%s.jsonl has %zu lines, not %zu",
              job->name, kind, json_array_size(actual), count);
    for (size_t i = 0; i < count; i++) {
        const char *key;
        json_t *right;
        json_object_foreach(json_array_get(expected, i), key, right) {
            const json_t *value = json_object_get(json_array_get(actual, i), key);
            cr_assert(is_near(right, value, key), "%s/%s.jsonl, line %zu: %s is %s, not %s",
                      job->name, kind, i + 1, key, shown(value), shown(right));
        }
    }
}

// Estimates the squared distance between a tensor's change and the oracle's, from their sketches.
// The difference of their norms is a lower bound.
static double squared_error(const json_t *expected, const struct tensor *start,
                            const struct tensor *end) {
    cr_assert(start->count == end->count, "%s has changed its size", start->name);
    double sketch[SKETCH_SIZE] = {0}, squares = 0, error = 0;
    for (int64_t i = 0; i < start->count; i++) {
        double change = (double)start->values[i] - end->values[i];
        uint64_t bits = random_bits(0, i);
        sketch[bits % SKETCH_SIZE] += bits >> 63 ? -change : change;
        squares += change * change;
    }
    const json_t *right = json_object_get(expected, "sketch");
    for (size_t i = 0; i < SKETCH_SIZE; i++)
        error += pow(sketch[i] - json_number_value(json_array_get(right, i)), 2);
    return fmax(error, pow(sqrt(squares) - number_at(expected, "norm"), 2));
}

static void assert_model_matches(const struct job *job, const json_t *tensors) {
    const json_t *first = json_array_get(tensors, 0), *each;
    const char *folder = formatted("%s/%s", job->name, text_at(first, "end")), *worst = "";
    struct tensors start = tensors_read(text_at(first, "start")), end = tensors_read(folder);
    double change = 0, error = 0, worst_error = 0;
    size_t i;
    json_array_foreach(tensors, i, each) {
        const char *name = text_at(each, "name");
        double part = squared_error(each, tensor_named(start, name), tensor_named(end, name));
        if (!(part <= worst_error)) {
            worst = name;
            worst_error = part;
        }
        error += part;
        change += pow(number_at(each, "norm"), 2);
    }
    cr_assert(sqrt(error / change) <= ROUNDING, "%s is off by %.3g of the change, most in %s",
              folder, sqrt(error / change), worst);
}

// The stored tensors, as an object with an array for each folder that the job writes.
static json_t *stored_models(const char *stored) {
    json_t *models = kept_json(json_object()), *tensors = stored_part(stored, "tensors"), *each;
    size_t i;
    json_array_foreach(tensors, i, each) {
        const char *folder = text_at(each, "end");
        if (!json_object_get(models, folder))
            json_object_set_new(models, folder, json_array());
        json_array_append(json_object_get(models, folder), each);
    }
    return models;
}

void assert_matches_oracle(const struct job *job, const char *stored) {
    assert_lines_match(job, stored, "samples");
    assert_lines_match(job, stored, "metrics");
    json_t *models = stored_models(stored), *tensors;
    const char *folder;
    json_object_foreach(models, folder, tensors) {
        assert_model_matches(job, tensors);
    }
    size_t steps = json_array_size(stored_part(stored, "metrics"));
    if (steps > 0 && json_array_size(stored_part(stored, "samples")) > 0)
        assert_on_policy(job, steps);
}

void assert_same_training(const struct job *expected, const struct job *actual,
                          const char *stored) {
    json_t *models = stored_models(stored), *tensors;
    const char *folder;
    json_object_foreach(models, folder, tensors) {
        assert_same_change(text_at(json_array_get(tensors, 0), "start"),
                           formatted("%s/%s", expected->name, folder),
                           formatted("%s/%s", actual->name, folder));
    }
}

void assert_same_sample(const json_t *expected, const json_t *actual) {
    static const char *const keys[] = {"prompt_ids", "completion_ids", "logprobs", "reward"};
    cr_assert(json_array_size(json_object_get(expected, "logprobs")) > 0);
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const json_t *right = json_object_get(expected, keys[i]);
        const json_t *value = json_object_get(actual, keys[i]);
        cr_assert(right == value || json_equal(right, value), "%s is %s, not %s", keys[i],
                  shown(value), shown(right));
    }
}

void assert_same_samples(const struct job *expected, const struct job *actual) {
    const json_t *right = job_lines(expected, "samples"), *lines = job_lines(actual, "samples");
    cr_assert(json_array_size(right) > 0 && json_array_size(right) == json_array_size(lines),
              "%s has %zu samples, and %s %zu", expected->name, json_array_size(right),
              actual->name, json_array_size(lines));
    for (size_t i = 0; i < json_array_size(right); i++)
        assert_same_sample(json_array_get(right, i), json_array_get(lines, i));
}

void assert_on_policy(const struct job *job, size_t steps) {
    const json_t *metrics = job_lines(job, "metrics"), *line;
    cr_assert(json_array_size(metrics) == steps, "%s made %zu steps, not %zu", job->name,
              json_array_size(metrics), steps);
    size_t i;
    json_array_foreach(metrics, i, line) {
        cr_assert(number_at(line, "logprob_gap") == 0 && isfinite(number_at(line, "loss")),
                  "%s: %s", job->name, shown(line));
    }
}
