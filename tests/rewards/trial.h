// A test's own rewards. JSON here is written with ' for ".
#pragma once

#include "tests/rewards/batch.h"
#include "tests/support/support.h"

json_t *parsed(const char *json);

// Opens the items of `list` in the test's folder. They last until trial_close or the next call.
struct rewards *trial_open(const char *list, struct error *error);
void trial_close(void);

// For the trials that follow: one --set argument, and what rewards_open watches.
void trial_set(const char *setting);
void trial_watch(int (*stop_signal)(void));
const struct config *trial_config(void);

// The totals of the items of `samples`, in groups of `group_size`, such as "1 0 nan"; or NULL.
const char *trial_totals(const char *list, const char *samples, int group_size,
                         struct error *error);

// The same, with each sample a group.
void assert_totals(const char *expected, const char *list, const char *samples);
void assert_fails(const char *text, const char *list, const char *samples);
