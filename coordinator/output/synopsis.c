// Words the summary at the start of a job, and the directions at its end.
#include "coordinator/output/synopsis.h"

#include <string.h>

#include "common/base/file.h"
#include "common/terminal/terminal.h"
#include "common/weights/architecture.h"

// Takes the text. A path need not be UTF-8, which JSON must be.
static void add(json_t *synopsis, const char *label, struct buffer *text) {
    struct buffer safe = {0};
    terminal_escape(&safe, text->data, true);
    json_array_append_new(synopsis, json_pack("[ss]", label, safe.data));
    buffer_free(&safe);
    buffer_free(text);
}

static void append_count(struct buffer *text, int64_t count, const char *noun) {
    buffer_printf(text, "%s %s%s", phrase_count(count).text, noun, count == 1 ? "" : "s");
}

static void add_task(json_t *synopsis, const struct config *config) {
    struct buffer text = {0};
    buffer_printf(&text, "%s", task_name(config->task));
    if (config->name)
        buffer_printf(&text, " (job \"%s\")", config->name);
    if (task_trains(config->task)) {
        buffer_printf(&text, ", ");
        append_count(&text, config->training.steps, "step");
        buffer_printf(&text, " of ");
        append_count(&text, config->training.batch_size,
                     task_is_rl(config->task) ? "prompt" : "row");
        if (task_is_rl(config->task) && config->generation.samples_per_prompt > 1)
            buffer_printf(&text, " with %lld samples each",
                          (long long)config->generation.samples_per_prompt);
        buffer_printf(&text, ", learning rate %g", config->training.learning_rate);
    }
    add(synopsis, "task", &text);
}

static void append_parameters(struct buffer *text, const struct job *job,
                              const struct store *store) {
    struct layout layout = store_layout(job, store);
    double count = (double)layout_elements(&layout);
    if (count >= 1e9)
        buffer_printf(text, "%.2fB", count / 1e9);
    else if (count >= 1e6)
        buffer_printf(text, "%.1fM", count / 1e6);
    else
        buffer_printf(text, "%s", phrase_count((int64_t)count).text);
}

static void add_model(json_t *synopsis, const struct config *config, const struct job *job,
                      int32_t model) {
    const struct store *base = &job->stores[job->models[model].base];
    const struct store *trained = job_trained_store(job, model);
    struct buffer text = {0};
    // The configuration's name for a model from the hub says more than its folder in the cache.
    bool is_subject = config->model.path && strcmp(base->folder, job->stores[0].folder) == 0;
    buffer_printf(&text, "%s (%s, ", is_subject ? config->model.path : base->folder,
                  architecture_name(&base->shape));
    append_parameters(&text, job, base);
    buffer_printf(&text, "%s parameters%s", base->random ? " random" : "",
                  base->quantized ? " in NF4" : "");
    if (trained && trained->lora.rank) {
        buffer_printf(&text, "; LoRA trains ");
        append_parameters(&text, job, trained);
    }
    buffer_printf(&text, trained || !task_trains(config->task) ? ")" : ", frozen)");
    add(synopsis, job->models[model].name, &text);
}

static void add_rewards(json_t *synopsis, const struct config_rewards *rewards) {
    struct buffer text = {0};
    for (size_t i = 0; i < rewards->count; i++) {
        buffer_printf(&text, "%s", i ? " + " : "");
        if (rewards->items[i].weight != 1)
            buffer_printf(&text, "%g * ", rewards->items[i].weight);
        buffer_printf(&text, "%s", rewards->items[i].name);
    }
    if (rewards->count)
        add(synopsis, "rewards", &text);
}

static void add_data(json_t *synopsis, const char *label, const char *name,
                     const struct dataset *dataset) {
    if (!dataset)
        return;
    const struct dataset_counts *counts = dataset_counts(dataset);
    const struct {
        int64_t count;
        const char *fate;
    } notes[] = {{counts->dropped, "dropped as too long"},
                 {counts->truncated, "truncated"},
                 {counts->empty, "left out as empty"},
                 {counts->identical_pairs, "with identical chosen and rejected"}};
    struct buffer text = {0};
    if (name)
        buffer_printf(&text, "%s: ", name);
    append_count(&text, counts->kept, "row");
    buffer_printf(&text, " kept");
    if (counts->tokens)
        buffer_printf(&text, " (%s tokens)", phrase_count(counts->tokens).text);
    for (size_t i = 0; i < COUNT_OF(notes); i++)
        if (notes[i].count)
            buffer_printf(&text, ", %s %s", phrase_count(notes[i].count).text, notes[i].fate);
    add(synopsis, label, &text);
}

void synopsis_add_data(json_t *synopsis, const struct datasets *data) {
    add_data(synopsis, "data", NULL, data->train);
    for (size_t i = 0; i < data->evals.count; i++)
        add_data(synopsis, "held out", data->evals.items[i].name, data->evals.items[i].dataset);
    add_data(synopsis, "pretrain", NULL, data->pretrain);
}

static void add_text(json_t *synopsis, const char *label, const char *words) {
    struct buffer text = {0};
    buffer_printf(&text, "%s", words);
    add(synopsis, label, &text);
}

json_t *synopsis_new(const struct config *config, const struct job *job,
                     const struct datasets *data, const char *plan) {
    json_t *synopsis = json_array();
    add_task(synopsis, config);
    for (int32_t model = 0; model < job->model_count; model++)
        add_model(synopsis, config, job, model);
    if (task_is_rl(config->task) || !task_trains(config->task))
        add_rewards(synopsis, &config->rewards);
    synopsis_add_data(synopsis, data);
    add_text(synopsis, "plan", plan);
    add_text(synopsis, "output", config->output_dir);
    return synopsis;
}

void synopsis_print(const json_t *synopsis) {
    for (size_t i = 0; i < json_array_size(synopsis); i++) {
        const json_t *row = json_array_get(synopsis, i);
        terminal_line("%-10s %s", json_string_value(json_array_get(row, 0)),
                      json_string_value(json_array_get(row, 1)));
    }
}

// Only a model with a language head is saved with a generation_config.json.
static void print_loading(const char *folder) {
    json_t *path = json_string(folder);
    char *literal = json_dumps(path, JSON_ENCODE_ANY); // Python reads JSON's strings
    if (literal)
        terminal_line("%-10s transformers.AutoModelFor%s.from_pretrained(%s)", "load it",
                      folder_has(folder, "generation_config.json") ? "CausalLM"
                                                                   : "SequenceClassification",
                      literal);
    free(literal);
    json_decref(path);
}

void synopsis_print_results(const struct config *config, double seconds) {
    bool saves = task_trains(config->task) || config->task == TASK_EXPORT;
    const struct {
        const char *label, *name;
        bool wanted;
    } results[] = {{"samples", "samples.jsonl", !saves && config->task != TASK_SERVE},
                   {"report", "report.html", config->log.report},
                   {"adapter", "final-adapter", saves},
                   {"critic", "final-critic", saves},
                   {"average", "final-ema", saves},
                   {"model", "final", saves}};
    terminal_line("finished in %s", phrase_duration(seconds).text);
    for (size_t i = 0; i < COUNT_OF(results); i++) {
        char *path = path_join(config->output_dir, results[i].name);
        if (results[i].wanted && path_exists(path))
            terminal_line("%-10s %s", results[i].label, path);
        if (saves && i + 1 == COUNT_OF(results))
            print_loading(path);
        free(path);
    }
    if (config->name)
        terminal_text("\n"); // before the pipeline's next job
}
