// The order of preparation: hardware, paths, models, limits, rewards, data, plan.
#include "coordinator/setup/setup.h"

#include <string.h>

#include "common/base/file.h"
#include "common/base/number.h"
#include "common/base/text.h"
#include "common/checkpoint/checkpoint.h"
#include "common/terminal/terminal.h"
#include "coordinator/data/hub_split.h"
#include "coordinator/events/signals.h"
#include "coordinator/plan/gpus.h"
#include "coordinator/setup/extent.h"
#include "coordinator/setup/hardware.h"
#include "coordinator/setup/parent.h"

static bool report_download(void *meter, const char *file, int64_t done, int64_t total) {
    meter_download(meter, file, done, total);
    return !signals_stop();
}

static bool report_rows(void *meter, const char *key, int64_t done, int64_t total) {
    meter_rows(meter, key, done, total);
    return !signals_stop();
}

static void *keep(struct setup *setup, void *block) {
    ARRAY_PUSH(&setup->blocks, block);
    return block;
}

// Replaces each address with its files. `named` has the config and split for a whole data set.
static bool fetch_files(struct setup *setup, struct config_texts *files, struct hub_split named,
                        struct error *error) {
    struct hub_progress progress = {report_download, &setup->meter};
    struct hub_commits *commits = &setup->first_start.commits;
    struct path_list paths = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < files->count; i++) {
        char *fetched;
        named.address = files->items[i];
        if (!text_starts_with(named.address, HUB_DATA_PREFIX))
            ARRAY_PUSH(&paths, text_copy(named.address));
        else if (hub_names_data_set(named.address))
            ok = hub_split_fetch(named, commits, &paths, &progress, error);
        else if ((ok = hub_data_at(named.address, commits, &fetched, &progress, error)))
            ARRAY_PUSH(&paths, fetched);
    }
    for (size_t i = 0; i < paths.count; i++)
        keep(setup, paths.items[i]);
    ARRAY_PUSH(&paths, NULL);
    *files = (struct config_texts){keep(setup, paths.items), paths.count - 1};
    return ok;
}

// `files` are all of a key's, and `parts` its mixture or sets, if it has any.
static bool fetch_parts(struct setup *setup, struct config_texts *files,
                        struct config_mixture *parts, struct hub_split usual, struct error *error) {
    if (!parts->count)
        return fetch_files(setup, files, usual, error);
    parts->items = keep(setup, memory_copy(parts->items, parts->count * sizeof *parts->items));
    for (struct config_part *part = parts->items; part < parts->items + parts->count; part++) {
        struct hub_split named = {.config = part->config ? part->config : usual.config,
                                  .split = part->split ? part->split : usual.split};
        if (!fetch_files(setup, &part->path, named, error))
            return false;
    }
    *files = config_mixture_paths(parts);
    keep(setup, (void *)files->items);
    return true;
}

static bool fetch_data(struct setup *setup, struct config_data *data, struct error *error) {
    struct hub_split train = {.config = data->config, .split = data->split};
    struct hub_split eval = {.config = data->config, .split = data->eval_split};
    return fetch_parts(setup, &data->train, &data->mixture, train, error) &&
           fetch_parts(setup, &data->eval, &data->sets, eval, error) &&
           fetch_files(setup, &data->pretrain, (struct hub_split){.split = "train"}, error);
}

// Whether an earlier job writes any of the files. One that is there already may be half written.
static bool awaits_data(const struct model_search *search) {
    const struct config_data *data = &search->config->data;
    const struct config_texts lists[] = {data->train, data->eval, data->pretrain};
    for (size_t list = 0; list < COUNT_OF(lists); list++)
        for (size_t i = 0; i < lists[list].count; i++)
            if (models_earlier_job(search, lists[list].items[i]))
                return true;
    return false;
}

// Whether there are none to read now. A plan can do without those that are missing, and says so.
static bool lacks_rows(const struct model_search *search) {
    struct error cause;
    if (awaits_data(search) || !task_has_data(search->config->task))
        return true;
    if (!search->only_plans || datasets_find(search->config, &cause))
        return false;
    models_warn(search, "%s" PLAN_FOR_LIMITS, cause.message);
    return true;
}

// These come before the models, which may take minutes to download.
static bool check_paths(const struct model_search *search, bool hypothetical, struct error *error) {
    bool writes = !hypothetical && !search->config->only_evaluates;
    if (writes && !folder_check_writable(search->config->output_dir, error))
        return error_context(error, "output_dir");
    return lacks_rows(search) || datasets_precheck(search->config, error);
}

static bool check_parent(const struct setup *setup, const struct model_search *search,
                         struct error *error) {
    const struct config *config = &setup->config;
    return !setup->parent || models_earlier_job(search, config->resume_from) ||
           parent_check(setup->parent, config->output_dir, setup->first_start.bound, error);
}

static bool open_data(struct setup *setup, const struct model_search *search, struct error *error) {
    const struct job *job = &setup->job;
    if (lacks_rows(search) || (setup->models.primary != NONE && !setup->models.tokenizer))
        return true;
    struct config *local = keep(setup, memory_copy(&setup->config, sizeof setup->config));
    // An adapter may have resized the embeddings.
    bool knows_vocabulary =
        setup->models.primary != NONE && !models_skip_adapter(search, local->model.adapter);
    struct dataset_request request = {
        .config = local,
        .tokenizer = setup->models.tokenizer,
        .vocabulary = knows_vocabulary ? job->stores[0].shape.vocabulary : INT32_MAX,
        .max_prompt_tokens = (int32_t)local->data.max_prompt_tokens,
        .max_tokens = (int32_t)local->data.max_tokens,
        .lenient = setup->first_start.lenient,
        .progress = report_rows,
        .context = &setup->meter};
    if (!fetch_data(setup, &local->data, error)) {
        if (!search->only_plans || signals_stop())
            return false;
        models_warn(search, "%s" PLAN_FOR_LIMITS, error->message);
        return true;
    }
    if (!datasets_open(&request, &setup->data, error))
        return false;
    setup->local_data = &local->data;
    json_array_extend(setup->warnings, setup->data.warnings);
    enum task task = setup->config.task;
    return (task != TASK_SFT && task != TASK_DPO) || !setup->data.train ||
           models_learn_end_of_turn(&setup->models, search, job, setup->data.train, error);
}

static int32_t choice_of(enum config_switch value) {
    return value == SWITCH_AUTO ? PLAN_FREE : value == SWITCH_ON;
}

static bool read_stored_plan(const struct setup *setup, struct plan *plan, bool *is_own) {
    step_list steps = checkpoint_list(setup->config.output_dir, "");
    struct checkpoint *checkpoint = NULL;
    for (size_t i = 0; !checkpoint && i < steps.count; i++) {
        char *folder = checkpoint_path(setup->config.output_dir, steps.items[i], "");
        checkpoint = checkpoint_open(folder, &(struct error){0});
        free(folder);
    }
    *is_own = checkpoint != NULL;
    if (!checkpoint && setup->parent)
        checkpoint = checkpoint_open(setup->parent, &(struct error){0});
    bool found = checkpoint && checkpoint_plan(checkpoint, &setup->job, plan);
    checkpoint_close(checkpoint);
    ARRAY_FREE(&steps);
    return found;
}

// Fills in the stored choices. False if the user has asked for others.
static bool ask_as_before(struct plan_request *request, const struct plan *plan) {
    const struct plan_request asked = *request;
    int64_t least = asked.demand.unit_tokens, tokens = asked.micro_batch_tokens;
    if (!plan->max_positions) // the release that stored none had evaluations in its micro-batch
        least = larger(least, larger(asked.demand.evaluation.max_positions,
                                     asked.demand.evaluation.scored_tokens));
    if (tokens != PLAN_FREE && tokens != plan->micro_batch_tokens)
        tokens = larger(tokens, least);
    const int64_t choices[][2] = {
        {asked.stage, request->stage = plan->stage},
        {asked.offload_optimizer, request->offload_optimizer = plan->offload_optimizer},
        {asked.offload_parameters, request->offload_parameters = plan->offload_parameters},
        {asked.recompute, request->recompute = plan->recompute},
        {tokens, request->micro_batch_tokens = plan->micro_batch_tokens}};
    request->logit_rows = plan->logit_rows;
    for (size_t i = 0; i < COUNT_OF(choices); i++)
        if (choices[i][0] != PLAN_FREE && choices[i][0] != choices[i][1])
            return false;
    return true;
}

// The plan sets the order of sums. So a resumed or forked job keeps its plan, if that still fits
// and the user has asked for no other. Longer evaluations are no reason to give it up.
static bool choose_plan(struct setup *setup, struct error *error) {
    struct plan_request request = setup->request;
    struct plan stored;
    bool is_own;
    if (!setup->config.only_evaluates && read_stored_plan(setup, &stored, &is_own) &&
        ask_as_before(&request, &stored)) {
        if (plan_job(&setup->job, &request, &(struct error){0}))
            return true;
        int32_t tokens = request.demand.evaluation.max_positions;
        if (is_own && stored.max_positions && tokens > stored.max_positions) {
            error_set(error,
                      "%sdata.eval: the job's plan has no room for evaluations of %d tokens, and "
                      "another would round its training differently",
                      setup->job.generator == NONE ? "" : "eval.generation.max_new_tokens or ",
                      tokens);
            return error_hint(error, "restore that, and use --evaluate; or set another "
                                     "training.micro_batch_tokens, to have a new plan");
        }
    }
    return plan_job(&setup->job, &setup->request, error) ||
           gpus_explain_shortage(&setup->gpus, error);
}

static bool make_plan(struct setup *setup, struct error *error) {
    _Static_assert(CONFIG_AUTO == PLAN_FREE, "numbers pass from one to the other as they are");
    struct config *config = &setup->config;
    struct plan_request *request = &setup->request;
    request->demand = extent_demand(config, &setup->job, &setup->models, &setup->data);
    request->stage = (int32_t)config->sharding.stage;
    request->offload_optimizer = choice_of(config->sharding.offload_optimizer);
    request->offload_parameters = choice_of(config->sharding.offload_parameters);
    request->recompute = choice_of(config->training.recompute);
    request->micro_batch_tokens = config->training.micro_batch_tokens;
    request->tensor_parallel = (int32_t)config->generation.tensor_parallel;
    if (!choose_plan(setup, error) || !gpus_check_plan(&setup->gpus, &setup->job, error))
        return false;
    gpus_warn_of_others(&setup->gpus, setup->warnings);
    models_warn_of_long_factors(&setup->job, setup->warnings);

    const struct plan *plan = &setup->job.plan;
    config->sharding.stage = plan->stage;
    config->sharding.offload_optimizer = plan->offload_optimizer ? SWITCH_ON : SWITCH_OFF;
    config->sharding.offload_parameters = plan->offload_parameters ? SWITCH_ON : SWITCH_OFF;
    config->training.recompute = plan->recompute ? SWITCH_ON : SWITCH_OFF;
    config->training.micro_batch_tokens = plan->micro_batch_tokens;
    if (setup->job.generator != NONE)
        config->generation.tensor_parallel = plan->tensor_parallel;
    request->steps = extent_steps(config, setup->data.train);
    if (request->steps)
        config->training.steps = request->steps;
    return true;
}

// Rows that are held out come from the same files as the others, so either may have a column for
// both. Files of `data.eval` must have their own.
static bool check_columns(const struct setup *setup, struct error *error) {
    const struct datasets *data = &setup->data;
    if (!setup->rewards)
        return true;
    bool held_out = data->evals.count && !setup->config.data.eval.count, ok = true;
    if (data->train) {
        json_t *columns = json_copy((json_t *)dataset_columns(data->train));
        if (held_out)
            json_object_update_missing(columns,
                                       (json_t *)dataset_columns(data->evals.items[0].dataset));
        ok = rewards_check_row(setup->rewards, columns, error);
        json_decref(columns);
    }
    for (size_t i = 0; ok && !held_out && i < data->evals.count; i++)
        ok = rewards_check_row(setup->rewards, dataset_columns(data->evals.items[i].dataset),
                               error) ||
             error_context(error, "%s", data->evals.items[i].key);
    return ok;
}

void setup_print_warnings(const struct setup *setup) {
    const json_t *warnings = setup->warnings;
    for (size_t i = 0; i < json_array_size(warnings); i++)
        terminal_line("warning: %s", json_string_value(json_array_get(warnings, i)));
}

static bool open_rewards(struct setup *setup, struct error *error) {
    enum task task = setup->config.task;
    if (!setup->config.rewards.count ||
        !(task_is_rl(task) || task == TASK_GENERATE || task == TASK_SCORE))
        return true;
    setup->rewards = rewards_open(&setup->config, signals_stop, error);
    return setup->rewards != NULL;
}

static bool open_agents(struct setup *setup, struct error *error) {
    if (!config_has_episodes(&setup->config))
        return true;
    setup->agents = agents_open(&setup->config, signals_stop, error);
    return setup->agents != NULL;
}

static bool prepare_preview(struct setup *setup, const struct model_search *search,
                            struct error *error) {
    return check_paths(search, true, error) &&
           models_open(&setup->models, search, &setup->job, error) &&
           extent_settle_limits(&setup->config, &setup->job, &setup->models, error) &&
           open_data(setup, search, error);
}

static bool prepare_job(struct setup *setup, const struct model_search *search, bool hypothetical,
                        struct error *error) {
    struct config *config = &setup->config;
    return hardware_choose(config, hypothetical, &setup->gpus, &setup->job, &setup->request,
                           error) &&
           check_paths(search, hypothetical, error) && check_parent(setup, search, error) &&
           models_open(&setup->models, search, &setup->job, error) &&
           extent_settle_limits(config, &setup->job, &setup->models, error) &&
           open_rewards(setup, error) && open_agents(setup, error) &&
           open_data(setup, search, error) && check_columns(setup, error) &&
           make_plan(setup, error);
}

struct setup *setup_open(const struct config_jobs *jobs, size_t index, enum setup_aim aim,
                         struct error *error) {
    struct setup *setup = NEW(struct setup, 1);
    struct config *config = &setup->config;
    *config = jobs->items[index];
    setup->parent = keep(setup, parent_folder(config));
    setup->first_start = first_start_read(config->output_dir, setup->parent);
    setup->warnings = json_array();
    setup->job.seed = (uint64_t)config->seed;
    bool hypothetical = aim == SETUP_TO_PLAN && hardware_is_described(config);
    struct hub_progress hub_progress = {report_download, &setup->meter};
    struct model_search search = {.config = config,
                                  .earlier = jobs->items,
                                  .earlier_count = aim == SETUP_TO_RUN ? 0 : index,
                                  .without_weights = hypothetical || aim == SETUP_TO_PREVIEW,
                                  .without_hub_adapters = aim == SETUP_TO_PREVIEW,
                                  .only_plans = aim == SETUP_TO_PLAN,
                                  .progress = &hub_progress,
                                  .first_start = &setup->first_start,
                                  .warnings = setup->warnings};

    if (aim == SETUP_TO_PREVIEW ? prepare_preview(setup, &search, error)
                                : prepare_job(setup, &search, hypothetical, error)) {
        if (aim == SETUP_TO_PLAN)
            setup_print_warnings(setup);
        return setup;
    }
    if (config->name)
        error_context(error, "job \"%s\"", config->name);
    setup_close(setup);
    return NULL;
}

void setup_close(struct setup *setup) {
    if (!setup)
        return;
    agents_close(setup->agents);
    rewards_close(setup->rewards);
    datasets_close(&setup->data);
    models_close(&setup->models);
    first_start_free(&setup->first_start);
    json_decref(setup->warnings);
    for (size_t i = 0; i < setup->blocks.count; i++)
        free(setup->blocks.items[i]);
    ARRAY_FREE(&setup->blocks);
    free(setup);
}
