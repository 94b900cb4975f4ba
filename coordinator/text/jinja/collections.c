// The methods and filters of lists and mappings.
#include <string.h>

#include "coordinator/text/jinja/builtins.h"
#include "coordinator/text/jinja/format.h"
#include "coordinator/text/utf8.h"

static json_t *length(struct rendering *rendering, const struct call *call) {
    if (!json_is_string(call->subject))
        return value_from_integer(
            rendering, (json_int_t)json_array_size(value_items(rendering, call->subject)));
    struct text text = value_text(rendering, call->subject);
    return value_from_integer(rendering, (json_int_t)utf8_length(text.data, text.bytes));
}

static json_t *to_list(struct rendering *rendering, const struct call *call) {
    return value_items(rendering, call->subject);
}

static json_t *item_at(struct rendering *rendering, const struct call *call) {
    return value_item(rendering, to_list(rendering, call),
                      value_from_integer(rendering, call->variant));
}

static json_t *reverse(struct rendering *rendering, const struct call *call) {
    return value_reverse(rendering,
                         json_is_string(call->subject) ? call->subject : to_list(rendering, call));
}

static json_t *get(struct rendering *rendering, const struct call *call) {
    json_t *key = call->arguments[0];
    json_t *item = json_is_string(key)
                       ? json_object_get(call->subject, value_text(rendering, key).data)
                       : NULL;
    return item ? item : call->arguments[1] ? call->arguments[1] : json_null();
}

enum entry_part { ENTRY_VALUE, ENTRY_PAIR };

static json_t *entries_of(struct rendering *rendering, json_t *mapping, enum entry_part part) {
    if (!(value_kind(mapping) & (KIND_MAPPING | KIND_UNDEFINED)))
        return value_refuse(rendering, "take entries from", mapping);
    json_t *keys = value_items(rendering, mapping), *list = value_new_list(rendering);
    for (size_t index = 0; index < json_array_size(keys) && !rendering->failed; index++) {
        json_t *key = json_array_get(keys, index);
        json_t *value = json_object_get(mapping, json_string_value(key));
        value_append(rendering, list,
                     part == ENTRY_PAIR ? value_own(rendering, json_pack("[OO]", key, value))
                                        : value);
    }
    return list;
}

static json_t *entries(struct rendering *rendering, const struct call *call) {
    return entries_of(rendering, call->subject, call->variant);
}

// Follows a path such as "function.name" or "calls.0", if one is given.
static json_t *follow(struct rendering *rendering, json_t *item, json_t *path) {
    if (!is_given(path))
        return item;
    if (!json_is_string(path))
        return value_item(rendering, item, path);
    for (const char *at = value_text(rendering, path).data; !rendering->failed; at++) {
        size_t bytes = strcspn(at, ".");
        json_t *key = bytes > 0 && strspn(at, "0123456789") == bytes
                          ? value_from_integer(rendering, strtoll(at, NULL, 10))
                          : value_from_text(rendering, (struct text){at, bytes});
        item = value_item(rendering, item, key);
        at += bytes;
        if (!*at)
            break;
    }
    return item;
}

static json_t *follow_each(struct rendering *rendering, json_t *subject, json_t *path) {
    json_t *items = value_items(rendering, subject), *list = value_new_list(rendering);
    for (size_t index = 0; index < json_array_size(items); index++)
        value_append(rendering, list, follow(rendering, json_array_get(items, index), path));
    return list;
}

static json_t *join(struct rendering *rendering, const struct call *call) {
    json_t *separator =
        format_string(rendering, call->arguments[0] ? call->arguments[0] : rendering->undefined);
    return builtin_join(rendering, follow_each(rendering, call->subject, call->arguments[1]),
                        value_text(rendering, separator));
}

static json_t *sum(struct rendering *rendering, const struct call *call) {
    json_t *items = follow_each(rendering, call->subject, call->arguments[0]);
    json_t *total = call->arguments[1] ? call->arguments[1] : value_from_integer(rendering, 0);
    for (size_t index = 0; index < json_array_size(items) && !rendering->failed; index++)
        total = value_operate(rendering, OPERATION_ADD, total, json_array_get(items, index));
    return total;
}

// Calls the filter or test that argument `first` names, with the arguments after it.
static json_t *forward(struct rendering *rendering, const struct call *call, size_t first,
                       enum builtin_use use, json_t *subject) {
    struct call inner = {.subject = subject, .count = call->count - first - 1};
    for (size_t index = 0; index < inner.count; index++) {
        inner.arguments[index] = call->arguments[first + 1 + index];
        inner.names[index] = call->names[first + 1 + index];
    }
    return builtin_call(rendering, use, value_text(rendering, call->arguments[first]).data, &inner);
}

// Like the generators that they stand for, map and select find no items in none.
static json_t *items_if_any(struct rendering *rendering, json_t *subject) {
    return value_items(rendering, value_is_true(subject) ? subject : rendering->undefined);
}

static json_t *map(struct rendering *rendering, const struct call *call) {
    static const char *const parameters[] = {"attribute", "default"};
    struct call bound = *call;
    bool by_filter = call->count > 0 && !call->names[0];
    if (!by_filter && call_bind(rendering, &bound, "map", parameters, COUNT_OF(parameters)) &&
        !bound.arguments[0])
        return rendering_fail(rendering, "map needs a filter or an attribute");
    json_t *items = items_if_any(rendering, call->subject), *list = value_new_list(rendering);
    for (size_t index = 0; index < json_array_size(items) && !rendering->failed; index++) {
        json_t *item = json_array_get(items, index);
        item = by_filter ? forward(rendering, call, 0, USE_FILTER, item)
                         : follow(rendering, item, bound.arguments[0]);
        bool replaced = !by_filter && item == rendering->undefined && is_given(bound.arguments[1]);
        value_append(rendering, list, replaced ? bound.arguments[1] : item);
    }
    return list;
}

enum selection { SELECT_REJECTS = 1, SELECT_BY_ATTRIBUTE = 2 };

static json_t *select_items(struct rendering *rendering, const struct call *call) {
    size_t test = call->variant & SELECT_BY_ATTRIBUTE ? 1 : 0;
    if (call->count < test)
        return rendering_fail(rendering, "selectattr and rejectattr need an attribute");
    json_t *items = items_if_any(rendering, call->subject), *list = value_new_list(rendering);
    for (size_t index = 0; index < json_array_size(items) && rendering_spend(rendering, 0);
         index++) {
        json_t *item = json_array_get(items, index);
        json_t *verdict = follow(rendering, item, test ? call->arguments[0] : NULL);
        if (call->count > test)
            verdict = forward(rendering, call, test, USE_TEST, verdict);
        if (value_is_true(verdict) != (call->variant & SELECT_REJECTS))
            value_append(rendering, list, item);
    }
    return list;
}

// What each item is sorted or told apart by.
static json_t *keys_of(struct rendering *rendering, json_t *items, json_t *case_sensitive,
                       json_t *path) {
    json_t *keys = follow_each(rendering, items, path);
    for (size_t index = 0; !is_set(case_sensitive) && index < json_array_size(keys); index++) {
        struct call call = {.subject = json_array_get(keys, index)};
        if (json_is_string(call.subject))
            json_array_set(keys, index, builtin_call(rendering, USE_FILTER, "lower", &call));
    }
    return keys;
}

struct sorting {
    struct rendering *rendering;
    json_t *keys;
    bool descending;
};

static int compare_places(const void *left, const void *right, void *context) {
    const struct sorting *sorting = context;
    size_t a = *(const size_t *)left, b = *(const size_t *)right;
    int order =
        value_order(sorting->rendering, json_array_get(sorting->keys, sorting->descending ? b : a),
                    json_array_get(sorting->keys, sorting->descending ? a : b));
    return order ? order : (a > b) - (a < b);
}

static json_t *sort_by(struct rendering *rendering, json_t *items, json_t *keys, bool descending) {
    size_t count = json_array_size(items), *places = NEW(size_t, count);
    for (size_t index = 0; index < count; index++)
        places[index] = index;
    qsort_r(places, count, sizeof *places, compare_places,
            &(struct sorting){rendering, keys, descending});
    json_t *list = value_new_list(rendering);
    for (size_t index = 0; index < count; index++)
        value_append(rendering, list, json_array_get(items, places[index]));
    free(places);
    return list;
}

static json_t *sort(struct rendering *rendering, const struct call *call) {
    json_t *items = to_list(rendering, call);
    return sort_by(rendering, items,
                   keys_of(rendering, items, call->arguments[1], call->arguments[2]),
                   is_set(call->arguments[0]));
}

static json_t *sort_entries(struct rendering *rendering, const struct call *call) {
    if (value_kind(call->subject) != KIND_MAPPING)
        return value_refuse(rendering, "take entries from", call->subject);
    json_t *pairs = entries_of(rendering, call->subject, ENTRY_PAIR), *by = call->arguments[1];
    json_t *side =
        value_from_integer(rendering, by && strcmp(value_text(rendering, by).data, "value") == 0);
    return sort_by(rendering, pairs, keys_of(rendering, pairs, call->arguments[0], side),
                   is_set(call->arguments[2]));
}

static json_t *extreme(struct rendering *rendering, const struct call *call) {
    json_t *items = to_list(rendering, call);
    json_t *keys = keys_of(rendering, items, call->arguments[0], call->arguments[1]);
    json_t *first = json_array_get(sort_by(rendering, items, keys, call->variant), 0);
    return first ? first : rendering->undefined;
}

static json_t *unique(struct rendering *rendering, const struct call *call) {
    json_t *items = to_list(rendering, call), *seen = value_new_list(rendering),
           *list = value_new_list(rendering);
    json_t *keys = keys_of(rendering, items, call->arguments[0], call->arguments[1]);
    for (size_t index = 0; index < json_array_size(items) && !rendering->failed; index++) {
        if (json_is_true(value_operate(rendering, OPERATION_IN, json_array_get(keys, index), seen)))
            continue;
        value_append(rendering, seen, json_array_get(keys, index));
        value_append(rendering, list, json_array_get(items, index));
    }
    return list;
}

const struct builtin collection_builtins[] = {
    {"length", USE_FILTER, length, 0, 0, {0}},
    {"count", USE_FILTER, length, 0, 0, {0}},
    {"list", USE_FILTER, to_list, 0, 0, {0}},
    {"first", USE_FILTER, item_at, 0, 0, {0}},
    {"last", USE_FILTER, item_at, -1, 0, {0}},
    {"reverse", USE_FILTER, reverse, 0, 0, {0}},
    {"get", USE_MAPPING_METHOD, get, 0, 1, {"key", "default"}},
    {"keys", USE_MAPPING_METHOD, to_list, 0, 0, {0}},
    {"values", USE_MAPPING_METHOD, entries, ENTRY_VALUE, 0, {0}},
    {"items", USE_FILTER | USE_MAPPING_METHOD, entries, ENTRY_PAIR, 0, {0}},
    {"join", USE_FILTER, join, 0, 0, {"d", "attribute"}},
    {"sum", USE_FILTER, sum, 0, 0, {"attribute", "start"}},
    {"map", USE_FILTER, map, 0, BUILTIN_UNBOUND, {0}},
    {"select", USE_FILTER, select_items, 0, BUILTIN_UNBOUND, {0}},
    {"reject", USE_FILTER, select_items, SELECT_REJECTS, BUILTIN_UNBOUND, {0}},
    {"selectattr", USE_FILTER, select_items, SELECT_BY_ATTRIBUTE, BUILTIN_UNBOUND, {0}},
    {"rejectattr",
     USE_FILTER,
     select_items,
     SELECT_BY_ATTRIBUTE | SELECT_REJECTS,
     BUILTIN_UNBOUND,
     {0}},
    {"sort", USE_FILTER, sort, 0, 0, {"reverse", "case_sensitive", "attribute"}},
    {"dictsort", USE_FILTER, sort_entries, 0, 0, {"case_sensitive", "by", "reverse"}},
    {"min", USE_FILTER, extreme, false, 0, {"case_sensitive", "attribute"}},
    {"max", USE_FILTER, extreme, true, 0, {"case_sensitive", "attribute"}},
    {"unique", USE_FILTER, unique, 0, 0, {"case_sensitive", "attribute"}},
    {0},
};
