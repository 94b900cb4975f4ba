// Reads the hub's environment variables and the token file.
#include "coordinator/hub/environment.h"

#include <ctype.h>
#include <pwd.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "common/base/file.h"

#define BLANKS " \t\r\n"
enum { DEFAULT_TIMEOUT_SECONDS = 60, MAX_TIMEOUT_SECONDS = 1000000, TOKEN_LIMIT_BYTES = 4096 };

// The name of the first of these variables that is set and not empty, or NULL.
#define FIRST_SET(...) first_set((const char *const[]){__VA_ARGS__, NULL})

static const char *first_set(const char *const *names) {
    for (; *names; names++) {
        const char *value = getenv(*names);
        if (value && value[0])
            break;
    }
    return *names;
}

static const char *value_of(const char *name) {
    return name ? getenv(name) : NULL;
}

static bool is_true(const char *name) {
    static const char *const truths[] = {"1", "true", "yes", "on"};
    const char *value = value_of(name);
    for (size_t i = 0; value && i < COUNT_OF(truths); i++)
        if (strcasecmp(value, truths[i]) == 0)
            return true;
    return false;
}

// Replaces a leading ~ or ~USER, as Python's os.path.expanduser does.
static char *expand_user(const char *path) {
    if (path[0] != '~')
        return text_copy(path);
    size_t end = strcspn(path, "/");
    const char *home = end == 1 ? getenv("HOME") : NULL;
    if (!home) {
        char *name = text_format("%.*s", (int)end - 1, path + 1);
        const struct passwd *user = name[0] ? getpwnam(name) : getpwuid(getuid());
        home = user ? user->pw_dir : NULL;
        free(name);
    }
    return home ? text_format("%s%s", home, path + end) : text_copy(path);
}

// Replaces $NAME and ${NAME}, and leaves those that are not set, as os.path.expandvars does.
static char *expand_variables(const char *path) {
    struct buffer expanded = {0};
    buffer_clear(&expanded);
    for (const char *dollar; (dollar = strchr(path, '$'));) {
        bool braced = dollar[1] == '{' && strchr(dollar, '}');
        const char *start = dollar + 1 + braced, *end = start;
        while (braced ? *end != '}' : isalnum((unsigned char)*end) || *end == '_')
            end++;
        char *name = text_format("%.*s", (int)(end - start), start);
        const char *value = getenv(name), *after = end + braced;
        buffer_append(&expanded, path, (size_t)((value ? dollar : after) - path));
        buffer_printf(&expanded, "%s", value ? value : "");
        free(name);
        path = after;
    }
    buffer_printf(&expanded, "%s", path);
    return expanded.data;
}

// The path that a variable gives, or else `name` in `folder`. The caller frees it.
static char *path_from(const char *variable, const char *folder, const char *name) {
    char *given = variable ? text_copy(value_of(variable)) : path_join(folder, name);
    char *at_home = expand_user(given), *path = expand_variables(at_home);
    free(at_home);
    free(given);
    return path;
}

static bool set_token(struct hub_environment *environment, const char *text, const char *origin,
                      struct error *error) {
    const char *token = text + strspn(text, BLANKS);
    int length = 0;
    while (isgraph((unsigned char)token[length]))
        length++;
    if (token[length + strspn(token + length, BLANKS)]) {
        error_set(error, "%s does not hold just one token", origin);
        return error_hint(error, "put the token there alone, as hf_...");
    }
    environment->token = length ? text_format("%.*s", length, token) : NULL;
    return true;
}

static bool read_token(struct hub_environment *environment, const char *home, struct error *error) {
    if (is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
        return true;
    const char *variable = FIRST_SET("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
    if (variable && !set_token(environment, value_of(variable), variable, error))
        return false;
    if (environment->token)
        return true;
    char *path = path_from(FIRST_SET("HF_TOKEN_PATH"), home, "token");
    struct buffer contents = {0};
    bool ok = !path_exists(path) || (file_read_text(path, TOKEN_LIMIT_BYTES, &contents, error) &&
                                     set_token(environment, contents.data, path, error));
    buffer_free(&contents);
    free(path);
    return ok;
}

static bool read_endpoint(struct hub_environment *environment, struct error *error) {
    const char *given = value_of(FIRST_SET("HF_ENDPOINT"));
    char *endpoint = environment->endpoint = text_copy(given ? given : "https://huggingface.co");
    for (size_t end = strlen(endpoint); end > 0 && endpoint[end - 1] == '/'; end--)
        endpoint[end - 1] = '\0';
    if (strncasecmp(endpoint, "https://", 8) == 0 || strncasecmp(endpoint, "http://", 7) == 0)
        return true;
    error_set(error, "HF_ENDPOINT does not start with https:// or http://");
    return error_hint(error, "give the mirror's whole address, or unset it");
}

static bool read_timeout(const char *variable, long *seconds, struct error *error) {
    const char *value = value_of(FIRST_SET(variable));
    char *end = "";
    long given = value ? strtol(value, &end, 10) : 0;
    if (end[strspn(end, BLANKS)] || given < 0) {
        error_set(error, "%s is not a whole number of seconds", variable);
        return error_hint(error, "write one such as 60, or unset it");
    }
    given = given < MAX_TIMEOUT_SECONDS ? given : MAX_TIMEOUT_SECONDS;
    *seconds = given ? given : DEFAULT_TIMEOUT_SECONDS;
    return true;
}

bool hub_environment_read(struct hub_environment *environment, struct error *error) {
    const char *caches = value_of(FIRST_SET("XDG_CACHE_HOME"));
    char *home = path_from(FIRST_SET("HF_HOME"), caches ? caches : "~/.cache", "huggingface");
    const char *offline = FIRST_SET("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE");
    // huggingface_hub reads the SSL_ ones since 1.0, and read the other two before.
    const char *certificates =
        FIRST_SET("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE");
    *environment = (struct hub_environment){
        .cache = path_from(FIRST_SET("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), home, "hub"),
        .offline_by = is_true(offline) ? offline : NULL,
        .certificates = value_of(certificates),
        .certificates_by = certificates,
        .without_links = is_true("HF_HUB_DISABLE_SYMLINKS"),
    };
    bool ok = read_endpoint(environment, error) && read_token(environment, home, error) &&
              read_timeout("HF_HUB_ETAG_TIMEOUT", &environment->metadata_seconds, error) &&
              read_timeout("HF_HUB_DOWNLOAD_TIMEOUT", &environment->download_seconds, error);
    free(home);
    return ok;
}

void hub_environment_free(struct hub_environment *environment) {
    free(environment->endpoint);
    free(environment->cache);
    free(environment->token);
}
