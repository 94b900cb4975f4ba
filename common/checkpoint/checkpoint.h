// The format of a checkpoint: a manifest, checkpoint.json, and a shard from each rank for each
// trained model. A shard holds the arrays below one after another, and an array holds that rank's
// share of each unit. The manifest gives the units' sizes, with one number for layers that are all
// of a size and otherwise a list. Its digest ties the shards to it.
//
// Users keep these. What format 1 means never changes, and that includes where
// common/model/layout.h puts a tensor within its unit: tests/fixtures/checkpoints has one that must
// go on opening.
#pragma once

#include <jansson.h>

#include "common/base/memory.h"
#include "common/checkpoint/shard.h"
#include "common/job/job.h"

enum { CHECKPOINT_FORMAT = 1 };

enum saved_array { SAVED_WEIGHTS, SAVED_FIRST, SAVED_SECOND, SAVED_AVERAGE };

struct saved_model {
    const char *name;
    int64_t version;
    enum head_kind head;
    int32_t arrays, units;                          // only an averaged model has the last array
    int64_t elements[MAX_UNITS], shares[MAX_UNITS]; // of each unit, and of one rank's share of it
    json_t *lora;                                   // NULL unless the units are adapters
};

struct checkpoint {
    char *folder;
    json_t *manifest;
    uint64_t manifest_digest;
    int32_t ranks;
    int32_t model_count;
    struct saved_model models[MAX_MODELS]; // the first is the configuration's `model`
};

// `output_dir`/checkpoints/step-N, followed by `suffix`. The caller frees it.
char *checkpoint_path(const char *output_dir, int64_t step, const char *suffix);

// The steps that have such a folder, newest first. The caller frees the array.
typedef ARRAY(int64_t) step_list;
step_list checkpoint_list(const char *output_dir, const char *suffix);

// How a trained model of a running job is saved, apart from its version and `lora`.
struct saved_model saved_model_of(const struct job *job, int32_t model);
json_t *saved_lora_of(const struct job *job, int32_t model); // a new object, or NULL
int64_t saved_model_values(const struct saved_model *model); // in each of its shards

// Adds the format, the plan and the models to `manifest`, and writes it.
bool checkpoint_write_manifest(const char *folder, json_t *manifest, const struct job *job,
                               const int64_t *versions, uint64_t *manifest_digest,
                               struct error *error);

bool checkpoint_is_in(const char *folder);
bool checkpoint_is_too_new(const char *folder); // for this release

// Reads the manifest, and checks that every shard is there and of the right size.
struct checkpoint *checkpoint_open(const char *folder, struct error *error);
void checkpoint_close(struct checkpoint *checkpoint); // takes NULL

struct shard checkpoint_shard(const struct checkpoint *checkpoint, const struct saved_model *model,
                              int32_t rank);

// Checks every digest in one rank's shards.
bool checkpoint_verify(const struct checkpoint *checkpoint, int32_t rank, struct error *error);

// Fills in the choices of the plan, and `max_positions` if that was stored, but not the sizes that
// follow from them. Returns false if they were made for another kind of device or number of ranks.
bool checkpoint_plan(const struct checkpoint *checkpoint, const struct job *job, struct plan *plan);

// The saved state of one of the job's trained models. Fails if it is missing or of another form.
const struct saved_model *checkpoint_match(const struct checkpoint *checkpoint,
                                           const struct job *job, int32_t model,
                                           struct error *error);
bool saved_model_fits(const struct saved_model *model, const struct layout *layout);

// Elements [first, first + count) of a unit, from whichever shards have them. Past the end of the
// unit they are zero.
struct saved_range {
    enum saved_array array;
    int32_t unit;
    int64_t first, count;
};

bool checkpoint_read(const struct checkpoint *checkpoint, const struct saved_model *model,
                     struct saved_range range, float *to, struct error *error);

// Completes the hint of a failure to write a checkpoint, and returns false.
bool checkpoint_hint_retry(struct error *error);
