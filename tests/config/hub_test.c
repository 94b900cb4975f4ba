// The hub client against a mock hub.
#include <unistd.h>

#include "common/base/file.h"
#include "coordinator/hub/hub.h"
#include "tests/config/mock_hub.h"
#include "tests/support/support.h"

#define WEIGHTS "abcdefghijklmnopqrstuvwxyz"
#define CACHED "home/hub/models--owner--name/"
#define SNAPSHOT CACHED "snapshots/" MOCK_COMMIT

static const struct mock_file usual_files[] = {
    {"README.md", "read me", false},    {"config.json", "{}", false},
    {"pytorch_model.bin", "old", true}, {"model.safetensors", WEIGHTS, true},
    {"tokenizer.json", "[]", false},    {0},
};

static struct mock_hub hub = {.files = usual_files};
static struct error error;

static void start(void) {
    mock_hub_start(&hub);
}

static void stop(void) {
    mock_hub_stop(&hub);
}

TestSuite(hub, .init = start, .fini = stop);

static bool fetch_with(const char *name, enum hub_need need, const struct hub_progress *progress) {
    char *folder;
    bool ok = hub_model(name, need, &folder, progress, &error);
    if (ok)
        cr_assert_str_eq(folder, scratch_path(SNAPSHOT));
    free(folder);
    return ok;
}

static bool fetch(void) {
    return fetch_with("owner/name", HUB_WITH_WEIGHTS, NULL);
}

static void assert_holds(const char *relative, const char *expected) {
    struct buffer contents = {0};
    assert_ok(file_read(scratch_path(relative), 1024, &contents, &error));
    cr_assert_str_eq(contents.data, expected);
    buffer_free(&contents);
}

Test(hub, fetches_what_is_needed_once_into_the_standard_layout) {
    assert_ok(fetch_with("owner/name", HUB_WITHOUT_WEIGHTS, NULL));
    cr_assert_eq(hub.downloads, 2);
    assert_ok(fetch());
    assert_ok(fetch());
    cr_assert_eq(hub.downloads, 3);
    assert_holds(SNAPSHOT "/model.safetensors", WEIGHTS);
    assert_holds(CACHED "blobs/small1", "{}");
    assert_holds(CACHED "refs/main", MOCK_COMMIT);
    char target[64] = "";
    cr_assert_gt(readlink(scratch_path(SNAPSHOT "/model.safetensors"), target, sizeof target - 1),
                 0);
    cr_assert_str_eq(target, "../../blobs/large3");
}

Test(hub, fetches_the_shards_of_an_index_at_a_revision) {
    hub.files = (struct mock_file[]){
        {"config.json", "{}", false},
        {"pytorch_model.bin.index.json",
         "{\"weight_map\": {\"a\": \"1.bin\", \"b\": \"2.bin\", \"c\": \"1.bin\"}}", false},
        {"1.bin", "one", true},
        {"2.bin", "two", true},
        {"3.bin", "unused", true},
        {0}};
    assert_ok(fetch_with("owner/name@refs/pr/7", HUB_WITH_WEIGHTS, NULL));
    cr_assert_str_eq(hub.listed, "/api/models/owner/name/revision/refs%2Fpr%2F7");
    cr_assert_eq(hub.downloads, 4);
    assert_holds(SNAPSHOT "/2.bin", "two");
    assert_holds(CACHED "refs/refs/pr/7", MOCK_COMMIT);
}

Test(hub, uses_the_cache_when_offline_or_when_the_hub_is_down) {
    assert_ok(fetch_with("owner/name", HUB_WITHOUT_WEIGHTS, NULL));
    hub.refusal = "503 Unavailable";
    assert_ok(fetch_with("owner/name", HUB_WITHOUT_WEIGHTS, NULL));
    assert_refused(fetch(), "model.safetensors: the hub answered with HTTP 503");
    hub.requests = 0;
    setenv("HF_HUB_OFFLINE", "1", 1);
    assert_ok(fetch_with("owner/name@" MOCK_COMMIT, HUB_WITHOUT_WEIGHTS, NULL));
    assert_refused(fetch_with("owner/other", HUB_WITHOUT_WEIGHTS, NULL), "HF_HUB_OFFLINE is set");
    cr_assert_eq(hub.requests, 0);
}

Test(hub, uses_what_another_program_cached) {
    scratch_file(CACHED "refs/main", MOCK_COMMIT);
    scratch_file(SNAPSHOT "/config.json", "{}");
    setenv("HF_HUB_OFFLINE", "TRUE", 1);
    setenv("HF_HUB_CACHE", scratch_path("home/hub"), 1);
    setenv("HF_HOME", scratch_path("unused"), 1);
    assert_refused(fetch(), "model.safetensors or pytorch_model.bin: not in the cache");
    scratch_file(SNAPSHOT "/pytorch_model.bin", "old");
    assert_ok(fetch());
}

Test(hub, resumes_after_broken_connections) {
    hub.cut_after = 5;
    assert_ok(fetch());
    assert_holds(SNAPSHOT "/model.safetensors", WEIGHTS);
    cr_assert_eq(hub.large_bytes, strlen(WEIGHTS));
}

static bool stop_at_ten_bytes(void *context, const char *file, int64_t done_bytes,
                              int64_t total_bytes) {
    (void)context;
    return strcmp(file, "model.safetensors") != 0 || done_bytes < 10 || total_bytes != 26;
}

Test(hub, resumes_after_an_interruption) {
    hub.cut_after = 10;
    assert_refused(
        fetch_with("owner/name", HUB_WITH_WEIGHTS, &(struct hub_progress){stop_at_ten_bytes, NULL}),
        "interrupted");
    assert_holds(CACHED "blobs/large3.incomplete", "abcdefghij");
    cr_assert(!path_exists(scratch_path(SNAPSHOT "/model.safetensors")));
    assert_ok(fetch());
    assert_holds(SNAPSHOT "/model.safetensors", WEIGHTS);
    cr_assert_eq(hub.large_bytes, strlen(WEIGHTS));
}

Test(hub, starts_again_when_the_server_ignores_the_range) {
    scratch_file(CACHED "blobs/large3.incomplete", "abc");
    hub.ignores_ranges = true;
    assert_ok(fetch());
    assert_holds(SNAPSHOT "/model.safetensors", WEIGHTS);
}

Test(hub, refuses_a_file_of_the_wrong_size) {
    assert_ok(fetch_with("owner/name", HUB_WITHOUT_WEIGHTS, NULL));
    hub.surplus = "!";
    assert_refused(fetch(), "more than the file's 26 bytes");
    hub.surplus = NULL;
    hub.cut_after = 5;
    hub.ignores_ranges = true;
    assert_refused(fetch(), "model.safetensors: the request to the hub failed");
    cr_assert(!path_exists(scratch_path(CACHED "blobs/large3")));
}

Test(hub, the_token_goes_to_the_hub_alone) {
    scratch_file("home/token", "hf_secret\r\n");
    assert_ok(fetch());
    cr_assert_eq(hub.tokens_at_hub, hub.requests - 1);
    cr_assert_eq(hub.tokens_elsewhere, 0);
    setenv("HF_TOKEN", "hf_secret\nmore", 1);
    assert_refused(fetch(), "HF_TOKEN does not hold just one token");
    cr_assert(!strstr(error.message, "secret") && !strstr(error.hint, "secret"));
}

Test(hub, says_why_it_was_refused) {
    static const char *const refusals[][3] = {
        {"401 No\r\nX-Error-Code: GatedRepo", "owner/name: the repository is gated", "HF_TOKEN"},
        {"401 No\r\nX-Error-Code: RepoNotFound", "not found on the hub, or private", "spelling"},
        {"404 No\r\nX-Error-Code: RevisionNotFound", "no such revision", "branch"},
        {"200 OK\r\n\r\n<html>", "not a commit and a list of files", "proxy"},
        {"302 Found\r\nLocation: /again", "redirects", "HF_ENDPOINT"},
    };
    for (size_t i = 0; i < COUNT_OF(refusals); i++) {
        hub.refusal = refusals[i][0];
        assert_refused(fetch(), refusals[i][1]);
        cr_assert(strstr(error.hint, refusals[i][2]), "%s", error.hint);
    }
    hub.refusal = NULL;
    hub.files = (struct mock_file[]){{"config.json", "{}", false}, {"model.gguf", "", true}, {0}};
    assert_refused(fetch(), "has no model.safetensors or pytorch_model.bin");
}

Test(hub, names_from_the_server_stay_in_the_cache) {
    hub.refusal = "200 OK\r\n\r\n{\"sha\": \"../outside\", \"siblings\": []}";
    assert_refused(fetch(), "not a commit");
    hub.refusal = NULL;
    hub.etag = "../outside";
    assert_refused(fetch(), "no usable ETag");
    hub.etag = NULL;
    hub.files = (struct mock_file[]){
        {"config.json", "{}", false},
        {"model.safetensors.index.json", "{\"weight_map\": {\"a\": \"../../outside\"}}", false},
        {0}};
    assert_refused(fetch(), "a file outside itself");
    cr_assert(!path_exists(scratch_path(CACHED "outside")));
    static const char *const invalid[] = {"",     "../a", "/a", "a/",     "a/b/c",
                                          "a--b", "a b",  "a@", "a@../b", "a?b"};
    for (size_t i = 0; i < COUNT_OF(invalid); i++)
        assert_refused(fetch_with(invalid[i], HUB_WITH_WEIGHTS, NULL), "is not a hub name");
}

Test(hub, fetches_data_files_by_glob) {
    hub.files = (struct mock_file[]){{"main/train-0.csv", "a", true},
                                     {"main/train-1.csv", "b", false},
                                     {"main/test.csv", "c", false},
                                     {0}};
    const char *snapshot = "home/hub/datasets--owner--rows/snapshots/" MOCK_COMMIT;
    char *path;
    assert_ok(hub_data("hf://datasets/owner/rows@v%2F1/main/train-*.csv", &path, NULL, &error));
    cr_assert_str_eq(hub.listed, "/api/datasets/owner/rows/revision/v%2F1");
    cr_assert_str_eq(path, scratch_path(formatted("%s/main/train-*.csv", snapshot)));
    free(path);
    cr_assert_eq(hub.downloads, 2);
    assert_holds(formatted("%s/main/train-0.csv", snapshot), "a");
    assert_refused(hub_data("hf://datasets/owner/rows/none.csv", &path, NULL, &error),
                   "has no none.csv");
    assert_refused(hub_data("hf://datasets/owner/rows", &path, NULL, &error),
                   "not the address of a data file");
    setenv("HF_HUB_OFFLINE", "1", 1); // a glob must not quietly match only what is cached
    assert_refused(hub_data("hf://datasets/owner/rows@v%2F1/main/*.csv", &path, NULL, &error),
                   "main/test.csv: not in the cache");
}
