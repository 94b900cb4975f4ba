// Answers questions about the table of keys: what a key takes, and which one a user meant.
#include <float.h>
#include <string.h>
#include <strings.h>

#include "common/base/number.h"
#include "common/base/text.h"
#include "coordinator/config/keys.h"

const struct key *key_find(const struct key *keys, const char *name) {
    for (const struct key *key = keys; key->name; key++)
        if (strcmp(key->name, name) == 0)
            return key;
    return NULL;
}

char *key_join(const char *section, const char *name) {
    return text_format("%s%s%s", section, section[0] ? "." : "", name);
}

bool key_takes_auto(const struct key *key) {
    return key->takes_auto || (key->fallback && strcmp(key->fallback, "auto") == 0);
}

// The limits are those of the 32-bit types that the values become in messages and kernels.
double key_high(const struct key *key) {
    if (key->high != 0)
        return key->high;
    return key->type == KEY_INTEGER ? (double)INT32_MAX : (double)FLT_MAX;
}

static void describe_range(const struct key *key, struct buffer *text) {
    if (key->high == 0)
        buffer_printf(text, key->above_low ? " above %.16g" : " from %.16g", key->low);
    else if (key->above_low)
        buffer_printf(text, " above %.16g, up to %.16g", key->low, key->high);
    else
        buffer_printf(text, " from %.16g to %s%.16g", key->low, key->below_high ? "below " : "",
                      key->high);
}

void key_describe(const struct key *key, struct buffer *text) {
    static const char *const kinds[] = {
        [KEY_INTEGER] = "a whole number",
        [KEY_REAL] = "a number",
        [KEY_PAIR] = "a list of two numbers",
        [KEY_COUNTS] = "a list of whole numbers",
        [KEY_BOOLEAN] = "true or false",
        [KEY_SWITCH] = "true, false",
        [KEY_CHOICE] = "one of",
        [KEY_TEXT] = "a string",
        [KEY_PATH] = "a path",
        [KEY_SOURCE] = "a path or a hub name",
        [KEY_PROGRAM] = "a program's name or path",
        [KEY_FUNCTION] = "\"FILE.py:FUNCTION\" or \"MODULE:FUNCTION\"",
        [KEY_TEMPLATE] = "Jinja text, or the path of a file of it",
        [KEY_TEXTS] = "a string or a list of strings",
        [KEY_FILES] = "a path, a glob, an hf://datasets/ address or a list of them",
        [KEY_ROWS] =
            "a path, a glob, an hf://datasets/ address, a list of them or a list of objects",
        [KEY_SETS] = "a path, a glob, an hf://datasets/ address, a list of them or sets by name",
        [KEY_WORDS] = "a list of strings",
        [KEY_OBJECT] = "an object",
        [KEY_NAMES] = "an object of strings",
        [KEY_SECTION] = "an object",
        [KEY_MODEL] = "a path, a hub name or an object",
        [KEY_REWARDS] = "a list of objects",
        [KEY_TOOLS] = "a list of objects",
        [KEY_IMPORT] = "an object or a path",
        [KEY_JOBS] = "a list of objects",
        [KEY_REMARK] = "a string",
    };
    buffer_printf(text, "%s", kinds[key->type]);
    if (key->type <= KEY_COUNTS)
        describe_range(key, text);
    if (key->type == KEY_TEXTS && key->choices)
        buffer_printf(text, ", each one of");
    for (size_t i = 0; key->choices && key->choices[i]; i++)
        buffer_printf(text, "%s \"%s\"", i ? "," : "", key->choices[i]);
    if (key_takes_auto(key))
        buffer_printf(text, " or \"auto\"");
    if (key->takes_all)
        buffer_printf(text, " or \"all\"");
}

// Insertions, deletions, replacements and swaps of neighbours.
size_t spelling_distance(const char *typed, const char *known) {
    enum { LONGEST = 64 };
    size_t rows = strlen(typed), columns = strlen(known);
    if (rows > LONGEST || columns > LONGEST)
        return SIZE_MAX;
    int64_t edits[LONGEST + 1][LONGEST + 1];
    for (size_t i = 0; i <= rows; i++) {
        for (size_t j = 0; j <= columns; j++) {
            if (i == 0 || j == 0) {
                edits[i][j] = (int64_t)(i + j);
                continue;
            }
            bool same = strncasecmp(&typed[i - 1], &known[j - 1], 1) == 0;
            edits[i][j] =
                smaller(smaller(edits[i - 1][j], edits[i][j - 1]) + 1, edits[i - 1][j - 1] + !same);
            if (i > 1 && j > 1 && typed[i - 1] == known[j - 2] && typed[i - 2] == known[j - 1])
                edits[i][j] = smaller(edits[i][j], edits[i - 2][j - 2] + 1);
        }
    }
    size_t distance = (size_t)edits[rows][columns];
    return distance <= (columns + 1) / 3 ? distance : SIZE_MAX;
}

static bool is_alias(const struct key *key, const char *name) {
    char *aliases = text_format(" %s ", key->aliases ? key->aliases : "");
    char *word = text_format(" %s ", name);
    bool found = name[0] && strcasestr(aliases, word);
    free(word);
    free(aliases);
    return found;
}

struct search {
    const char *section, *name, *path; // where the unknown key stands, its name, and both joined
    char *best;
    size_t best_cost;
};

// The closest spelling wins. Among equals a key of the same section wins, and then the shallower:
// `learning_rate` at the top means training's rather than the critic's.
static void search_keys(struct search *search, const struct key *keys, const char *section,
                        size_t detour) {
    bool here = strcmp(section, search->section) == 0;
    for (const struct key *key = keys; key->name; key++) {
        char *path = key_join(section, key->name);
        size_t distance = spelling_distance(search->name, key->name);
        if (is_alias(key, search->name) || strcmp(path, search->path) == 0)
            distance = 0;
        if (distance == SIZE_MAX && here && strlen(search->name) >= 4 &&
            (strcasestr(key->name, search->name) || strcasestr(search->name, key->name)))
            distance = 4;
        size_t cost = distance == SIZE_MAX ? SIZE_MAX : 8 * distance + (here ? 0 : 9 + detour);
        if (cost < search->best_cost) {
            free(search->best);
            search->best = text_copy(path);
            search->best_cost = cost;
        }
        if (key->type == KEY_ROWS || key_lists_objects(key)) {
            bool inside = text_starts_with(search->section, path);
            char *item =
                inside
                    ? strndup(search->section,
                              strlen(path) + 1 + strcspn(search->section + strlen(path) + 1, "."))
                    : key_join(path, "0");
            search_keys(search, key->keys, item, detour + 3);
            free(item);
        } else if (key->keys) {
            search_keys(search, key->keys, path, detour + (key->type == KEY_MODEL ? 2 : 1));
        }
        free(path);
    }
}

char *key_nearest(const char *section, const char *name) {
    char *path = key_join(section, name);
    struct search search = {.section = section, .name = name, .path = path, .best_cost = SIZE_MAX};
    search_keys(&search, config_keys, "", 0);
    free(path);
    return search.best;
}
