// Picks out the reward, or the number beside it, that a selector names.
#include "coordinator/rewards/selectors.h"

#include <math.h>

static bool check_selector(const struct config *config, const char *path, const char *selector,
                           const json_t *keys, struct error *error) {
    const char *key = NULL;
    int reward = selector ? config_selected_reward(config, selector, &key) : -1;
    if (!key)
        return true;
    const char *name = config->rewards.items[reward].name;
    json_t *given = json_object_get(keys, name);
    if (!given || json_object_get(given, key))
        return true;
    struct buffer list = {0};
    for (void *at = json_object_iter(given); at; at = json_object_iter_next(given, at))
        buffer_printf(&list, "%s%s", list.bytes ? ", " : "", json_object_iter_key(at));
    error_set(error, "%s is \"%s\", but the reward has given no number called \"%s\"", path,
              selector, key);
    error_hint(error, "\"%s\" alone is its value; beside that it gave: %s", name,
               list.bytes ? list.data : "nothing");
    buffer_free(&list);
    return false;
}

bool selectors_check(const struct config *config, const json_t *keys, struct error *error) {
    return check_selector(config, "eval.pass_by", config->eval.pass_by, keys, error) &&
           check_selector(config, "algorithm.filter_by", config->algorithm.filter_by, keys, error);
}

double rewards_select(const struct config *config, const char *selector, double total,
                      const double *values, const json_t *extras) {
    if (!selector)
        return total;
    const char *key;
    int reward = config_selected_reward(config, selector, &key);
    INVARIANT(reward >= 0);
    if (!key)
        return values[reward];
    const json_t *extra = json_object_get(extras, selector);
    return extra ? json_number_value(extra) : NAN;
}
