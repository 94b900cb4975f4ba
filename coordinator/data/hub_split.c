// Reads a data set's card, and downloads the files of one split.
#include "coordinator/data/hub_split.h"

#include <curl/curl.h>

#include "common/base/file.h"
#include "common/base/text.h"
#include "common/terminal/terminal.h"
#include "coordinator/config/yaml_file.h"
#include "coordinator/data/splits.h"
#include "coordinator/hub/repository.h"

#define CARD_FILE "README.md"
enum { MAX_CARD_BYTES = 16 << 20 };

// The YAML between two lines of --- at the top. `*card` stays NULL if it lists no configs.
static bool parse_card(struct buffer text, json_t **card, struct error *error) {
    const char *start = text.data + strspn(text.data, " \t\r\n");
    const char *end = text_starts_with(start, "---") ? strstr(start, "\n---") : NULL;
    if (!end || !memmem(start, end - start, "configs", strlen("configs")))
        return true;
    text.bytes = end + 1 - text.data;
    *card = yaml_parse(CARD_FILE, &text, NULL, error);
    return *card || error_hint(error, "name the files instead: " HUB_DATA_PREFIX "OWNER/NAME/FILE");
}

static bool read_card(struct hub_repository *repository, json_t **card, struct error *error) {
    json_t *found = hub_repository_match(repository, CARD_FILE);
    char *path = path_join(repository->snapshot, CARD_FILE);
    struct buffer text = {0};
    bool ok = !json_array_size(found) ||
              (hub_repository_fetch(repository, CARD_FILE, error) &&
               file_read_text(path, MAX_CARD_BYTES, &text, error) && parse_card(text, card, error));
    buffer_free(&text);
    free(path);
    json_decref(found);
    return ok;
}

static bool fetch_split(struct hub_repository *repository, struct hub_split split,
                        struct path_list *paths, struct error *error) {
    if (!repository->listing)
        terminal_line("warning: %s: the split is found among the cached files, and the hub may "
                      "have more",
                      repository->id);
    json_t *card = NULL, *all = hub_repository_match(repository, "**/*");
    json_t *files = read_card(repository, &card, error)
                        ? split_find_files(card, all, split.config, split.split, error)
                        : NULL;
    bool ok = files != NULL;
    for (size_t i = 0; ok && i < json_array_size(files); i++) {
        const char *file = json_string_value(json_array_get(files, i));
        ok = hub_repository_fetch(repository, file, error);
        ARRAY_PUSH(paths, path_join(repository->snapshot, file));
    }
    json_decref(files);
    json_decref(all);
    json_decref(card);
    return ok;
}

bool hub_split_fetch(struct hub_split split, struct hub_commits *commits, struct path_list *paths,
                     const struct hub_progress *progress, struct error *error) {
    INVARIANT(hub_names_data_set(split.address));
    char *name = curl_easy_unescape(NULL, split.address + strlen(HUB_DATA_PREFIX), 0, NULL);
    if (!name || !hub_name_is_valid(name)) {
        curl_free(name);
        error_set(error, "\"%s\" is not the address of a data set", split.address);
        return error_hint(error, "write " HUB_DATA_PREFIX "OWNER/NAME, or OWNER/NAME@REVISION");
    }
    char *revision = name;
    struct hub_repository repository = {
        .kind = "datasets", .id = strsep(&revision, "@"), .progress = progress, .commits = commits};
    repository.revision = revision ? revision : "main";
    bool ok =
        hub_repository_open(&repository, error) && fetch_split(&repository, split, paths, error);
    if (ok)
        hub_repository_record(&repository);
    hub_repository_close(&repository);
    curl_free(name);
    return ok || error_context(error, "%s", split.address);
}
