// Writes the weights of a Hugging Face model folder, or a PEFT adapter folder, a unit at a time.
#pragma once

#include "common/weights/architecture.h"
#include "common/weights/slices.h"

struct weights_export {
    const char *folder; // made if it is missing
    const struct model_shape *shape;
    enum dtype dtype; // of the files

    // For a model, whose units are those of layout_of_base.
    int64_t shard_bytes; // 0 for the hub's 5 GB

    // For an adapter instead, whose units are those of layout_of_adapters.
    const struct lora *lora; // NULL for a model
    const char *base_model;  // the hub name or path that PEFT records; may be NULL
    module_set replaced;     // the base's modules that go with the adapter, whole
};

struct weights_writer;

// Writes any adapter_config.json and claims the disk space. It keeps no pointer into `export`.
struct weights_writer *weights_create(const struct weights_export *export, struct error *error);

// Takes each unit once, in any order, from host memory that has it as `layout` says. Empty units
// may be left out.
bool weights_write_unit(struct weights_writer *writer, const struct layout *layout, int32_t unit,
                        const void *from, struct error *error);

// An adapter's replaced modules come from the units of its base, likewise.
bool weights_write_replaced(struct weights_writer *writer, const struct layout *base, int32_t unit,
                            const void *from, struct error *error);

// Moves the next few megabytes to the disk, and returns false when none are left. It is optional,
// and lets a caller see progress in what would be one long wait in weights_finish.
bool weights_flush_some(struct weights_writer *writer);

// Returns once the files are on the disk. Until then they do not load.
bool weights_finish(struct weights_writer *writer, struct error *error);

// Finished or not; the folder stays. Takes NULL.
void weights_writer_close(struct weights_writer *writer);
