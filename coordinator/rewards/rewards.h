// Computes the job's rewards on threads of its own, starting on each sample as it is submitted.
//
// One thread calls these functions, and only open and close block. For each batch of samples:
//
//   rewards_begin, then rewards_submit or rewards_skip for every slot, in any order
//   rewards_poll whenever rewards_descriptor is readable, until it is done or has failed
//   rewards_set for each {"model"} reward, which is computed elsewhere; any time after begin
//   rewards_value and rewards_total
//
// Rewards are numbered as in the configuration, models included. Child processes run in sessions of
// their own, are waited for by pid, and die with this process, however it ends. One that dies first
// is started again.
#pragma once

#include <jansson.h>
#include <stdint.h>

#include "coordinator/config/config.h"

struct rewards;

// Starts the children and imports the Python functions. `config` must outlive the result.
// It fails within a twentieth of a second once `stop_signal`, which may be NULL, gives other than
// 0.
struct rewards *rewards_open(const struct config *config, int (*stop_signal)(void),
                             struct error *error);
void rewards_close(struct rewards *rewards); // abandons unfinished work; NULL is fine

int rewards_count(const struct rewards *rewards);
const char *rewards_name(const struct rewards *rewards, int reward);

// A row's right answer, or NULL.
json_t *rewards_answer(const json_t *columns);

// Whether a data set has the columns that the rewards are known to need. Call it before training,
// for each data set, with a row that has every column that any of its rows has. A Python function
// gets None for those that a sample's own row lacks.
bool rewards_check_row(struct rewards *rewards, const json_t *columns, struct error *error);

// For the batches that follow: the passes through the training rows that are done, as a fraction.
// A TRL function reads it in `trainer_state.epoch`, and training.steps in `max_steps`.
void rewards_set_epoch(struct rewards *rewards, double epoch);

// Forgets the last batch, finished or not. `step` counts the steps already done.
// Each run of `group_size` slots holds the samples of one
// prompt, which a TRL function gets in one call; `group_size` divides `slots`.
void rewards_begin(struct rewards *rewards, int64_t step, int64_t slots, int64_t group_size);

// All of it is copied, or shared by reference count: do not change the JSON values afterwards.
struct reward_input {
    int64_t row;                   // for error messages
    json_t *columns, *prompt;      // as in struct example_text
    struct buffer completion;      // DECODE_SKIP_SPECIAL
    struct buffer full_prompt;     // the prompt's ids, with DECODE_KEEP_SPECIAL
    struct buffer full_completion; // the completion's ids, with DECODE_KEEP_SPECIAL
    const int32_t *completion_ids;
    size_t completion_tokens;

    // Of an episode, or else NULL.
    json_t *episode; // more members for the sample: see scorer.h
    json_t *scores;  // by name, {"value", "extras"} of the rewards that its program has computed
};

// A new reference to what a Python reward is told about a sample: see scorer.h. `rewards` may be
// NULL.
json_t *rewards_describe(const struct rewards *rewards, const struct config *config,
                         const struct reward_input *input);

void rewards_submit(struct rewards *rewards, int64_t slot, const struct reward_input *input);
// For an episode that has failed. No reward sees it, and all its values are NaN.
void rewards_skip(struct rewards *rewards, int64_t slot);

enum rewards_state { REWARDS_WAITING, REWARDS_DONE, REWARDS_FAILED };

// Readable when rewards_poll may have a new answer; rewards_poll drains it.
int rewards_descriptor(const struct rewards *rewards);
// Done once every slot has been submitted and computed. A failure fills in `error`, and is final.
enum rewards_state rewards_poll(struct rewards *rewards, struct error *error);

void rewards_set(struct rewards *rewards, int64_t slot, int reward, double value);

// Unweighted; NaN for a null or non-finite value.
double rewards_value(const struct rewards *rewards, int64_t slot, int reward);
// The weighted sum of the values that are not NaN; NaN when there are none.
double rewards_total(const struct rewards *rewards, int64_t slot);
// A new reference to the numbers that came beside the values, each named "REWARD/KEY"; or NULL.
json_t *rewards_extras(const struct rewards *rewards, int64_t slot);

// A sample's value under `selector`, which is eval.pass_by or algorithm.filter_by: the unweighted
// value of a reward, one of its extras, or for NULL the total. NaN where the sample has none. The
// other arguments are what the three functions above gave for the sample, so it outlasts the batch.
double rewards_select(const struct config *config, const char *selector, double total,
                      const double *values, const json_t *extras);
