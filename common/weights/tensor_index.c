// Takes the prefixes off the names of stored tensors.
#include "common/weights/tensor_index.h"

#include "common/base/text.h"
#include "common/weights/slices.h"

// What wraps a model before it is saved: DistributedDataParallel, torch.compile, PEFT, and
// DeepSpeed-Chat's reward model, whose spelling was mended in 2023.
static const char *const containers[] = {"module.", "_orig_mod.", ADAPTER_PREFIX, "rwtransformer.",
                                         "rwtranrsformer."};

// Before the language model of a multimodal one, in the files of one version of transformers or
// another.
static const char *const text_prefixes[] = {WRAPPED_PREFIX, "language_model."};

static const char *after(const char *prefix, const char *name) {
    return text_starts_with(name, prefix) ? name + strlen(prefix) : name;
}

bool tensor_index_open(struct tensor_index *index, const struct catalog *catalog,
                       const struct model_shape *shape, struct error *error) {
    *index = (struct tensor_index){catalog, json_object()};
    for (size_t i = 0; i < catalog->tensors.count; i++) {
        const char *name = catalog->tensors.items[i].name;
        for (size_t w = 0; w < COUNT_OF(containers); w++)
            name = after(containers[w], name);
        for (size_t p = 0; p < COUNT_OF(text_prefixes); p++)
            name = after(text_prefixes[p], name);
        name = after(architecture_of(shape)->prefix, name);
        if (json_object_get(index->unclaimed, name))
            return error_set(error, "the weights hold %s twice", name);
        json_object_set_new_nocheck(index->unclaimed, name, json_integer((json_int_t)i));
    }
    return true;
}

void tensor_index_close(struct tensor_index *index) {
    json_decref(index->unclaimed);
}

const struct stored_tensor *tensor_index_find(const struct tensor_index *index, const char *name) {
    const json_t *place = json_object_get(index->unclaimed, name);
    return place ? &index->catalog->tensors.items[json_integer_value(place)] : NULL;
}

const struct stored_tensor *tensor_index_claim(struct tensor_index *index, const char *name) {
    const struct stored_tensor *tensor = tensor_index_find(index, name);
    json_object_del(index->unclaimed, name);
    return tensor;
}
