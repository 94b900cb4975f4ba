// Finds the files of one model, and checks them: its weights, its adapter and its tokenizer.
#pragma once

#include "common/job/job.h"
#include "coordinator/config/config.h"
#include "coordinator/setup/first_start.h"
#include "coordinator/text/tokenizer.h"

struct model_search {
    const struct config *config;
    // The jobs before this one in its pipeline, when it is only being checked. Until one has run,
    // its starting model stands in for its result, which has the same shape and tokenizer.
    const struct config *earlier;
    size_t earlier_count;
    bool without_weights;      // only configuration and tokenizer files are needed
    bool without_hub_adapters; // of those, only the tokenizers are needed
    bool only_plans;           // so the tokenizers and the rows may be missing
    const struct hub_progress *progress;
    struct first_start *first_start; // gains the commits of the names that are looked up
    json_t *warnings;                // an array of texts, to add to
};

// The earlier job whose folder holds `path`, or NULL.
const struct config *models_earlier_job(const struct model_search *search, const char *path);

// Whether the weights of `adapter`, which may be NULL, are left on the hub.
bool models_skip_adapter(const struct model_search *search, const char *adapter);

// Ends the warning of a plan that lacks something.
#define PLAN_FOR_LIMITS "; the job cannot run so, and this plan is for the token limits"

// Adds a warning, unless it is there already.
void models_warn(const struct model_search *search, const char *format, ...) PRINTF_LIKE(2);

// A model as the configuration asks for it.
struct model_spec {
    const char *name, *key;
    struct config_model model;
    enum head_kind head;
    bool trained;
    // An adapter from which only the tokenizer and the replaced tensors are taken, or NULL.
    const char *base_adapter;
};

struct model_files {
    struct store top;            // the adapters if there are any, or else the model
    char base_adapter[PATH_MAX]; // the folder that replaces some of the base's tensors, or empty
    bool quantized;              // the base is to be held in NF4
    bool pending;                // an earlier job has yet to write some of the files
};

bool model_files_find(const struct model_search *search, struct model_spec spec,
                      struct model_files *files, struct error *error);

// The one that the configuration names, or else the adapter's own, or else the model's. A
// search that only plans gives NULL for a folder that has none.
bool model_files_tokenizer(const struct model_search *search, struct model_spec spec,
                           struct tokenizer **tokenizer, struct error *error);
