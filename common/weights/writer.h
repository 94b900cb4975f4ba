// Writes a Hugging Face model folder or a PEFT adapter folder, a unit at a time.
#pragma once

#include "common/weights/architecture.h"

struct weights_export {
    const char *folder; // made if it is missing
    const struct model_shape *shape;
    enum dtype dtype; // of the files

    // For a model, whose units are those of layout_of_base.
    const char *source_folder;    // its config.json and generation_config.json are carried over
    struct end_tokens end_tokens; // none keeps the source's
    int64_t shard_bytes;          // 0 for the hub's 5 GB

    // For an adapter instead, whose units are those of layout_of_adapters.
    const struct lora *lora; // NULL for a model
    const char *base_model;  // the hub name or path that PEFT records; may be NULL
};

struct weights_writer;

// Writes the configuration files and claims the disk space. It keeps no pointer into `export`.
struct weights_writer *weights_create(const struct weights_export *export, struct error *error);

// Takes each unit once, in any order, from host memory that has it as `layout` says. Empty units
// may be left out.
bool weights_write_unit(struct weights_writer *writer, const struct layout *layout, int32_t unit,
                        const void *from, struct error *error);

// Returns once the files are on the disk. Until then they do not load.
bool weights_finish(struct weights_writer *writer, struct error *error);

// Finished or not; the folder stays. Takes NULL.
void weights_writer_close(struct weights_writer *writer);
