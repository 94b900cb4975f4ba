// Reads, edits and compares the weights that jobs start from and end with, by a safetensors reader
// that shares nothing with the engine's. Folders are relative to the scratch folder, as in job.h.
#pragma once

#include "tests/jobs/job.h"

// Gradients, and what a few steps of descent make of them, agree to this share of their norm.
#define ROUNDING 1e-4

// Makes AdamW plain descent with momentum, whose first step subtracts the gradient itself.
#define EXPOSE_GRADIENT "training.learning_rate=1e9 training.eps=1e9 training.max_grad_norm=0"

struct tensor {
    const char *name;
    int64_t rows, count;
    float *values;
};

struct tensors {
    struct tensor *items;
    size_t count;
};

struct tensors tensors_read(const char *folder);
struct tensor *tensor_named(struct tensors tensors, const char *name);
bool tensors_same(const struct tensor *one, const struct tensor *other); // bit for bit

// Copies a model folder, and replaces the copy's weights by the same tensors with other values.
void model_copy(const char *from, const char *to);
// The copy's config.json gets these members, from JSON with ' for each ".
void model_copy_with(const char *from, const char *to, const char *changes);
void tensors_rewrite(const char *folder, struct tensors tensors);

// Asserts that `actual` has moved from `start` as `expected` has, within rounding.
void assert_same_change(const char *start, const char *expected, const char *actual);
void assert_same_weights(const char *expected, const char *actual); // bit for bit
