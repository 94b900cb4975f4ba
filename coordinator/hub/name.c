// Checks the names, from users and from the hub, that become paths in the cache.
#include <ctype.h>
#include <string.h>

#include "coordinator/hub/repository.h"

enum { LONGEST_PART = 200 };

bool hub_path_is_safe(const char *path) {
    for (const char *part = path;; part++) {
        size_t length = 0;
        while (part[length] && part[length] != '/' && !iscntrl((unsigned char)part[length]))
            length++;
        bool only_dots = length <= 2 && strspn(part, ".") >= length;
        if (only_dots || length > LONGEST_PART)
            return false;
        part += length;
        if (*part != '/')
            return *part == '\0';
    }
}

// The hub's own rule: "--" is excluded because it stands for the slash in the cache.
static bool is_repository(const char *name, size_t length) {
    size_t slashes = 0;
    for (size_t i = 0; i < length; i++) {
        bool at_edge = i == 0 || i == length - 1 || name[i - 1] == '/' || name[i + 1] == '/';
        bool joins = strchr("-./", name[i]) && !at_edge && name[i - 1] != name[i];
        if (!isalnum((unsigned char)name[i]) && name[i] != '_' && !joins)
            return false;
        slashes += name[i] == '/';
    }
    return length > 0 && length <= LONGEST_PART && slashes <= 1;
}

bool hub_name_is_valid(const char *name) {
    size_t length = strcspn(name, "@");
    return is_repository(name, length) && (!name[length] || hub_path_is_safe(name + length + 1));
}

bool hub_is_commit(const char *text) {
    return strlen(text) == 40 && strspn(text, "0123456789abcdef") == 40;
}
