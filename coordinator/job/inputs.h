// Digests of what a job reads, which tell whether that has changed since an earlier start, wherever
// it lies now. They are stored, so a later release must give the same files the same digests.
#pragma once

#include "coordinator/setup/setup.h"

// A new object of digests, each named after the key that leads to the files: "model.path",
// "rewards.0.model.adapter", "data.train". Fails for a model that is a damaged checkpoint.
json_t *inputs_digest(const struct setup *setup, struct error *error);

// The name of a digest that both have, and that differs; or NULL.
const char *inputs_changed(json_t *before, const json_t *now);
