// Mutates a JSON document by its values, since nearly every change to its bytes is a syntax error.
#include <jansson.h>

#include "tests/fuzz/fuzz.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t bytes, size_t capacity);

static const char extremes[] =
    "[null, true, false, 0, 1, -1, 0.5, 1e-300, 1e300, 65536, 2147483647, 2147483648, "
    "-2147483649, 4611686018427387904, 9223372036854775807, \"\", \" \", \"auto\", \"é\", [], {}]";

// A member of an object, if it has a key, or else an item of an array.
struct place {
    json_t *parent, *value;
    const char *key;
    size_t index;
};

// Goes down from the root, and stops at each level one time in four. `value` may be NULL.
static struct place pick(json_t *parent, unsigned *seed) {
    struct place place = {.parent = parent};
    size_t count = json_object_size(parent) + json_array_size(parent);
    place.index = count ? (size_t)rand_r(seed) % count : 0;
    void *member = json_object_iter(parent);
    for (size_t i = 0; member && i < place.index; i++)
        member = json_object_iter_next(parent, member);
    place.key = json_object_iter_key(member);
    place.value = member ? json_object_iter_value(member) : json_array_get(parent, place.index);
    bool has_children = json_object_size(place.value) || json_array_size(place.value);
    return has_children && rand_r(seed) % 4 ? pick(place.value, seed) : place;
}

// Removes a value, or puts in its place an extreme one or another of the document's.
static void change(json_t *document, unsigned *seed) {
    json_t *others = rand_r(seed) % 2 ? json_loads(extremes, 0, NULL) : json_incref(document);
    json_t *value = rand_r(seed) % 8 ? json_deep_copy(pick(others, seed).value) : NULL;
    json_decref(others);
    struct place place = pick(document, seed);
    if (place.key && value)
        json_object_set(place.parent, place.key, value);
    else if (place.key)
        json_object_del(place.parent, place.key);
    else if (value)
        json_array_set(place.parent, place.index, value);
    else
        json_array_remove(place.parent, place.index);
    json_decref(value);
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t bytes, size_t capacity, unsigned seed) {
    json_t *document = rand_r(&seed) % 4 ? json_loadb((char *)data, bytes, 0, NULL) : NULL;
    if (!document)
        return LLVMFuzzerMutate(data, bytes, capacity);
    change(document, &seed);
    size_t written = json_dumpb(document, (char *)data, capacity, JSON_COMPACT);
    json_decref(document);
    return written < capacity ? written : capacity;
}
