// Digests of what a job reads, which tell whether that has changed since an earlier start, wherever
// it lies now. They are stored, so a later release must give the same files the same digests.
#pragma once

#include "coordinator/setup/setup.h"

// A new object of digests, each named after the key that leads to the files: "model.path",
// "rewards.0.model.adapter", "data.train". Fails for a model that is a damaged checkpoint.
json_t *inputs_digest(const struct setup *setup, struct error *error);

// Fails for a digest that both have, and that differs: "NAME has changed since `event`".
bool inputs_check(json_t *before, const json_t *now, const char *event, struct error *error);
