// PEFT's description of a LoRA adapter: adapter_config.json.
#pragma once

#include <jansson.h>

#include "common/weights/architecture.h"
#include "common/weights/slices.h"

// Gives the rank and alpha but no targets: the names of an adapter's tensors say what it adapts
// more plainly than target_modules, which may be a pattern.
bool adapter_read_config(const char *folder, struct lora *lora, struct adapter_form *form,
                         struct error *error);

// Makes room for two adapters of the files' rank in one, at the same scale.
bool adapter_double_rank(struct lora *lora, struct error *error);

#define NO_ROUTER_ADAPTERS "Baton adapts neither the router, mlp.gate, nor shared_expert_gate"

// `saved_modules` lists the modules_to_save, apart from a scalar head.
bool adapter_write_config(const char *folder, const struct model_shape *shape,
                          const struct lora *lora, const char *base_model,
                          const json_t *saved_modules, struct error *error);
