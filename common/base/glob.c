// Expands and matches globs one name at a time. The C library's glob has no `**`.
#include "common/base/glob.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <string.h>
#include <sys/stat.h>

#include "common/base/file.h"

enum { MAX_ALTERNATIVES = 1 << 16 };

void path_list_free(struct path_list *paths) {
    for (size_t i = 0; i < paths->count; i++)
        free(paths->items[i]);
    ARRAY_FREE(paths);
}

// The first of `stops` that is neither escaped nor inside further braces, or the text's end.
static const char *next_unnested(const char *text, const char *stops) {
    for (int depth = 0; *text && (depth > 0 || !strchr(stops, *text)); text++) {
        if (*text == '\\' && text[1])
            text++;
        else if (*text == '{')
            depth++;
        else if (*text == '}' && depth > 0)
            depth--;
    }
    return text;
}

// Stops once there are more than MAX_ALTERNATIVES.
static void expand_braces(const char *pattern, struct path_list *patterns) {
    const char *open = next_unnested(pattern, "{");
    const char *close = *open ? next_unnested(open + 1, "}") : open;
    if (!*close) {
        ARRAY_PUSH(patterns, text_copy(pattern));
        return;
    }
    for (const char *choice = open + 1; choice <= close && patterns->count <= MAX_ALTERNATIVES;) {
        const char *end = next_unnested(choice, ",}");
        char *chosen = text_format("%.*s%.*s%s", (int)(open - pattern), pattern,
                                   (int)(end - choice), choice, close + 1);
        expand_braces(chosen, patterns);
        free(chosen);
        choice = end + 1;
    }
}

// A path or a pattern, cut after its first name.
struct split {
    char *name;       // the caller frees it
    const char *rest; // NULL after the last name
};

static struct split split_first(const char *path) {
    size_t length = strcspn(path, "/");
    return (struct split){text_format("%.*s", (int)length, path),
                          path[length] ? path + length + 1 : NULL};
}

static bool names_match(const char *pattern, const char *path) {
    struct split wanted = split_first(pattern), given = split_first(path);
    bool matches;
    if (strcmp(wanted.name, "**") == 0)
        matches = names_match(wanted.rest ? wanted.rest : "*", path) ||
                  (given.rest && path[0] != '.' && names_match(pattern, given.rest));
    else if (fnmatch(wanted.name, given.name, FNM_PERIOD) != 0)
        matches = false;
    else if (wanted.rest && given.rest)
        matches = names_match(wanted.rest, given.rest);
    else
        matches = !wanted.rest && !given.rest;
    free(wanted.name);
    free(given.name);
    return matches;
}

bool glob_matches(const char *pattern, const char *path) {
    size_t literal = 0, same = 0;
    for (; pattern[same] && pattern[same] == path[same]; same++)
        if (pattern[same] == '/')
            literal = same + 1;
    if (!pattern[same] && !path[same])
        return true;
    struct path_list patterns = {0};
    expand_braces(pattern + literal, &patterns);
    bool matches = false;
    for (size_t i = 0; !matches && i < patterns.count; i++)
        matches = names_match(patterns.items[i], path + literal);
    path_list_free(&patterns);
    return matches;
}

// A folder that `**` has entered. A link back to one of them is not followed.
struct ancestor {
    struct stat status;
    const struct ancestor *parent;
};

// In these functions a `folder` is empty, for the working directory, or ends in a slash.
static bool walk(const char *folder, const char *pattern, struct path_list *paths,
                 struct error *error);

// Lists the paths of the entries whose names match. What is not a folder has none.
static bool list_folder(const char *folder, const char *pattern, struct path_list *entries,
                        struct error *error) {
    DIR *listing = opendir(folder[0] ? folder : ".");
    if (!listing)
        return errno == ENOENT || errno == ENOTDIR ||
               error_system(error, "cannot list the folder %s", folder);
    for (const struct dirent *entry; (entry = readdir(listing));) {
        const char *name = entry->d_name;
        bool is_special = !strcmp(name, ".") || !strcmp(name, "..") || !strcmp(name, "lost+found");
        if (!is_special && fnmatch(pattern, name, FNM_PERIOD) == 0)
            ARRAY_PUSH(entries, text_format("%s%s", folder, name));
    }
    closedir(listing);
    return true;
}

// Matches `rest` in the folder and in every folder below. With no `rest`, every file matches.
static bool walk_tree(const char *folder, const char *rest, const struct ancestor *parent,
                      struct path_list *paths, struct error *error) {
    struct ancestor here = {.parent = parent};
    if (stat(folder[0] ? folder : ".", &here.status) != 0)
        return true;
    for (; parent; parent = parent->parent)
        if (parent->status.st_dev == here.status.st_dev &&
            parent->status.st_ino == here.status.st_ino)
            return true;
    struct path_list entries = {0};
    bool ok =
        (!rest || walk(folder, rest, paths, error)) && list_folder(folder, "*", &entries, error);
    for (size_t i = 0; ok && i < entries.count; i++) {
        char *inside = path_join(entries.items[i], "");
        if (path_is_folder(inside))
            ok = walk_tree(inside, rest, &here, paths, error);
        else if (!rest)
            ARRAY_PUSH(paths, text_copy(entries.items[i]));
        free(inside);
    }
    path_list_free(&entries);
    return ok;
}

static bool walk(const char *folder, const char *pattern, struct path_list *paths,
                 struct error *error) {
    struct split next = split_first(pattern);
    struct path_list entries = {0};
    bool ok = true;
    if (strcmp(next.name, "**") == 0)
        ok = walk_tree(folder, next.rest, NULL, paths, error);
    else if (strpbrk(next.name, "*?[\\"))
        ok = list_folder(folder, next.name, &entries, error);
    else
        ARRAY_PUSH(&entries, text_format("%s%s", folder, next.name));
    for (size_t i = 0; ok && i < entries.count; i++) {
        char *inside = path_join(entries.items[i], "");
        struct stat status;
        if (next.rest)
            ok = walk(inside, next.rest, paths, error);
        else if (lstat(entries.items[i], &status) == 0) // a broken link is for its reader to name
            ARRAY_PUSH(paths, text_copy(entries.items[i]));
        free(inside);
    }
    path_list_free(&entries);
    free(next.name);
    return ok;
}

static int compare_paths(const void *left, const void *right) {
    return strcmp(*(char *const *)left, *(char *const *)right);
}

// A pattern with two `**` can reach one path in several ways.
static void add_sorted(const struct path_list *found, struct path_list *paths) {
    if (found->count > 1)
        qsort(found->items, found->count, sizeof found->items[0], compare_paths);
    for (size_t i = 0; i < found->count; i++)
        if (i == 0 || strcmp(found->items[i], found->items[i - 1]) != 0)
            ARRAY_PUSH(paths, text_copy(found->items[i]));
}

// The longest start of the pattern that is a folder, which the caller frees.
static char *existing_folder(const char *pattern) {
    char *folder = text_copy(pattern);
    for (size_t end = strlen(folder); end > 0; folder[--end] = '\0')
        if (folder[end - 1] == '/' && path_is_folder(folder))
            break;
    return folder;
}

bool glob_find(const char *pattern, struct path_list *paths, struct error *error) {
    if (path_exists(pattern)) {
        ARRAY_PUSH(paths, text_copy(pattern));
        return true;
    }
    char *folder = existing_folder(pattern);
    struct path_list patterns = {0};
    expand_braces(pattern + strlen(folder), &patterns);
    bool ok = patterns.count <= MAX_ALTERNATIVES ||
              error_set(error, "%s has more than %d alternatives", pattern, MAX_ALTERNATIVES);
    for (size_t i = 0; ok && i < patterns.count; i++) {
        struct path_list found = {0};
        ok = walk(folder, patterns.items[i], &found, error);
        add_sorted(&found, paths);
        path_list_free(&found);
    }
    path_list_free(&patterns);
    free(folder);
    return ok;
}
