// What a Hugging Face folder's configuration files say about its model.
#pragma once

#include <stddef.h>

#include "common/base/error.h"
#include "common/model/end_tokens.h"
#include "common/model/layout.h"

// Reads `folder`/config.json. Whatever Baton does not implement is refused by its key.
bool shape_read(const char *folder, enum head_kind head, struct model_shape *shape,
                struct error *error);

// Refuses what Baton lacks only for training that model.
bool shape_check_training(const char *folder, const struct model_shape *shape, struct error *error);

// Whether transformers has a class for the model with a scalar head.
bool architecture_has_classifier(const struct model_shape *shape);

const char *architecture_name(const struct model_shape *shape); // config.json's model_type

enum { MAX_LORA_RANK = 4096 };

// `names` are PEFT's names, such as "q_proj" or "mlp.c_proj"; none means every linear module of a
// layer. The targets come in the architecture's order, whatever the order of the names.
bool lora_resolve(const struct model_shape *shape, int32_t rank, float alpha,
                  const char *const *names, size_t name_count, struct lora *lora,
                  struct error *error);

// Every eos_token_id of generation_config.json and then of config.json, each once. Either file may
// be missing or name none.
bool end_tokens_read(const char *folder, struct end_tokens *tokens, struct error *error);
// The same, after those that `tokens` has.
bool end_tokens_add(const char *folder, struct end_tokens *tokens, struct error *error);
