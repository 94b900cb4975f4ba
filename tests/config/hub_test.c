// The hub client against a mock hub.
#include <criterion/criterion.h>
#include <criterion/redirect.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/file.h"
#include "common/base/glob.h"
#include "coordinator/hub/hub.h"
#include "tests/config/mock_hub.h"
#include "tests/support/support.h"

#define WEIGHTS "abcdefghijklmnopqrstuvwxyz"
#define CACHED "home/hub/models--owner--name/"
#define SNAPSHOT CACHED "snapshots/" MOCK_COMMIT

// From SHA-256, and from git hash-object.
#define WEIGHTS_BLOB "blobs/71c480df93d6ae2f1efad1447c66c9525e316218cf51fc8d9ed832f2daf18b73"
#define CONFIG_BLOB "blobs/9e26dfeeb6e641a33dae4961196235bdb965b21b"

static const struct mock_file usual_files[] = {
    {"README.md", "read me", false},    {"config.json", "{}", false},
    {"pytorch_model.bin", "old", true}, {"model.safetensors", WEIGHTS, true},
    {"tokenizer.json", "[]", false},    {0},
};

static struct mock_hub hub = {.files = usual_files};
static struct error error;

static void start(void) {
    cr_redirect_stderr();
    mock_hub_start(&hub);
}

static void stop(void) {
    mock_hub_stop(&hub);
}

TestSuite(hub, .init = start, .fini = stop);

static bool fetch_with(const char *name, enum hub_need need, const struct hub_progress *progress) {
    char *folder;
    bool ok = hub_model_at(name, need, NULL, &folder, progress, &error);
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

static void assert_said(const char *expected) {
    char said[4096] = "";
    fclose(stderr);
    cr_assert_gt(fread(said, 1, sizeof said - 1, cr_get_redirected_stderr()), 0);
    cr_assert(strstr(said, expected), "\"%s\" lacks \"%s\"", said, expected);
}

static size_t count_files(const char *pattern) {
    struct path_list paths = {0};
    assert_ok(glob_find(scratch_path(pattern), &paths, &error));
    size_t count = paths.count;
    path_list_free(&paths);
    return count;
}

Test(hub, fetches_what_is_needed_once_into_the_standard_layout) {
    assert_ok(fetch_with("owner/name", HUB_WITHOUT_WEIGHTS, NULL));
    cr_assert_eq(hub.downloads, 2);
    assert_ok(fetch());
    assert_ok(fetch());
    cr_assert_eq(hub.downloads, 3);
    assert_holds(SNAPSHOT "/model.safetensors", WEIGHTS);
    assert_holds(CACHED CONFIG_BLOB, "{}");
    assert_holds(CACHED "refs/main", MOCK_COMMIT);
    char target[128] = "";
    cr_assert_gt(readlink(scratch_path(SNAPSHOT "/model.safetensors"), target, sizeof target - 1),
                 0);
    cr_assert_str_eq(target, "../../" WEIGHTS_BLOB);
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
    hub.refusal = "503 Unavailable\r\nRetry-After: 3600";
    assert_ok(fetch_with("owner/name", HUB_WITHOUT_WEIGHTS, NULL));
    assert_refused(fetch(), "in all: the hub answered with HTTP 503");
    hub.requests = 0;
    setenv("HF_HUB_OFFLINE", "1", 1);
    assert_ok(fetch_with("owner/name@" MOCK_COMMIT, HUB_WITHOUT_WEIGHTS, NULL));
    assert_refused(fetch_with("owner/other", HUB_WITHOUT_WEIGHTS, NULL), "HF_HUB_OFFLINE is set");
    cr_assert_eq(hub.requests, 0);
    assert_said("so the cached commit " MOCK_COMMIT " is used");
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
    assert_holds(CACHED WEIGHTS_BLOB ".baton.incomplete", "abcdefghij");
    cr_assert(!path_exists(scratch_path(SNAPSHOT "/model.safetensors")));
    assert_ok(fetch());
    assert_holds(SNAPSHOT "/model.safetensors", WEIGHTS);
    cr_assert_eq(hub.large_bytes, strlen(WEIGHTS));
}

Test(hub, starts_again_when_the_server_ignores_the_range) {
    scratch_file(CACHED WEIGHTS_BLOB ".baton.incomplete", "abc");
    hub.ignores_ranges = true;
    assert_ok(fetch());
    assert_holds(SNAPSHOT "/model.safetensors", WEIGHTS);
}

Test(hub, leaves_the_partial_files_of_other_programs_alone) {
    scratch_file(CACHED WEIGHTS_BLOB ".incomplete", "abc.......");
    scratch_file(CACHED WEIGHTS_BLOB ".1a2b3c4d.incomplete", "abc...");
    assert_ok(fetch());
    assert_holds(CACHED WEIGHTS_BLOB, WEIGHTS);
    assert_holds(CACHED WEIGHTS_BLOB ".incomplete", "abc.......");
    cr_assert_eq(count_files(CACHED "**/*.incomplete"), 2);
    cr_assert_eq(hub.large_bytes, strlen(WEIGHTS));
}

Test(hub, copies_from_a_download_that_may_still_be_running) {
    int other = open(scratch_file(CACHED WEIGHTS_BLOB ".baton-1.incomplete", "abcdef"),
                     O_WRONLY | O_APPEND);
    assert_ok(fetch());
    cr_assert_eq(write(other, "ghi", 3), 3);
    close(other);
    assert_holds(CACHED WEIGHTS_BLOB, WEIGHTS);
    cr_assert_eq(hub.large_bytes, strlen(WEIGHTS) - 6);
    cr_assert_eq(count_files(CACHED "**/*.incomplete"), 0);
}

Test(hub, starts_again_when_the_earlier_bytes_were_wrong) {
    scratch_file(CACHED WEIGHTS_BLOB ".baton.incomplete", "abc.......");
    assert_ok(fetch());
    assert_holds(CACHED WEIGHTS_BLOB, WEIGHTS);
}

Test(hub, no_file_with_a_wrong_digest_enters_the_cache) {
    hub.corrupt_downloads = 2;
    assert_refused(fetch(), "config.json: the download does not have the digest");
    cr_assert_eq(count_files(CACHED "blobs/*"), 0);
    assert_ok(fetch_with("owner/name", HUB_WITHOUT_WEIGHTS, NULL));
    hub.corrupt_downloads = 2;
    assert_refused(fetch(), "model.safetensors: the download does not have the digest");
    cr_assert_eq(count_files(CACHED WEIGHTS_BLOB "*"), 0);
    hub.corrupt_downloads = 1;
    assert_ok(fetch());
    assert_holds(CACHED WEIGHTS_BLOB, WEIGHTS);
}

Test(hub, says_when_a_mirror_gives_no_digest) {
    hub.files = (struct mock_file[]){{"config.json", "{}", false}, {0}};
    hub.etag = "5e8f-1a";
    scratch_file(CACHED "blobs/5e8f-1a.baton.incomplete", "?");
    assert_ok(fetch_with("owner/name", HUB_WITHOUT_WEIGHTS, NULL));
    assert_holds(SNAPSHOT "/config.json", "{}");
    assert_said("config.json: the hub gives no digest");
}

Test(hub, goes_on_when_the_holder_of_the_lock_has_stalled) {
    const char *name = strchr(WEIGHTS_BLOB, '/');
    const char *path = formatted("home/hub/.locks/models--owner--name%s.lock", name);
    int lock = open(scratch_file(path, ""), O_RDWR);
    cr_assert_eq(flock(lock, LOCK_EX), 0);
    setenv("HF_HUB_DOWNLOAD_TIMEOUT", "2", 1);
    assert_ok(fetch());
    assert_said("another program's download has stalled");
    struct stat status;
    cr_assert(fstat(lock, &status) == 0 && (status.st_mode & 0777) == 0664);
    close(lock);
}

Test(hub, mends_a_link_whose_blob_is_gone_and_works_without_links) {
    assert_ok(fetch());
    cr_assert_eq(unlink(scratch_path(CACHED WEIGHTS_BLOB)), 0);
    cr_assert_eq(unlink(scratch_path(CACHED CONFIG_BLOB)), 0);
    assert_ok(fetch_with("owner/name", HUB_WITHOUT_WEIGHTS, NULL));
    assert_holds(CACHED CONFIG_BLOB, "{}");
    setenv("HF_HUB_DISABLE_SYMLINKS", "1", 1);
    assert_ok(fetch());
    assert_holds(SNAPSHOT "/model.safetensors", WEIGHTS);
    cr_assert_eq(count_files(CACHED WEIGHTS_BLOB "*"), 0);
}

Test(hub, waits_out_a_rate_limit_on_every_kind_of_request) {
    static const char *const limits[][2] = {
        {"GET /api/", "429 Slow\r\nRateLimit: \"api\";r=0;t=0\r\nRetry-After: 9999"},
        {"HEAD /owner/", "429 Slow\r\nRateLimit: \"resolvers\";r=7;t=9999\r\nRetry-After: 0"},
        {"GET /moved/", "429 Slow\r\nRetry-After: Thu, 01 Jan 2015 00:00:00 GMT"},
        {"GET /owner/", "503 Unavailable"},
    };
    for (size_t i = 0; i < COUNT_OF(limits); i++) {
        assert_ok(folder_remove(scratch_path("home"), &error));
        hub.refused = limits[i][0];
        hub.refusal = limits[i][1];
        hub.refusals_left = 1;
        assert_ok(fetch());
        cr_assert_eq(hub.refusals_left, 0);
    }
    assert_said("config.json: the hub limits the rate of requests (HTTP 429); waiting 1 s");
}

static bool stop_at_once(void *context, const char *file, int64_t done_bytes, int64_t total_bytes) {
    (void)context, (void)file, (void)done_bytes, (void)total_bytes;
    return false;
}

Test(hub, the_wait_is_bounded_and_can_be_interrupted) {
    hub.refusal = "429 Slow\r\nRateLimit: \"api\" ; r = 0 ; t = 900";
    assert_refused(fetch(), "a wait of 901 s would pass the limit of 900 s");
    hub.refusal = "429 Slow\r\nRetry-After: 800";
    assert_refused(
        fetch_with("owner/name", HUB_WITH_WEIGHTS, &(struct hub_progress){stop_at_once, NULL}),
        "interrupted");
    hub.refusal = "429 Slow\r\nRetry-After: 0";
    hub.requests = 0;
    assert_refused(fetch(), "after 5 retries: the hub limits the rate");
    cr_assert_eq(hub.requests, 6);
}

Test(hub, a_cached_listing_saves_the_wait) {
    assert_ok(fetch_with("owner/name", HUB_WITHOUT_WEIGHTS, NULL));
    hub.refused = "GET /api/";
    hub.refusal = "429 Slow\r\nRetry-After: 0";
    hub.refusals_left = 2;
    assert_ok(fetch());
    cr_assert_eq(hub.refusals_left, 1);
    assert_holds(SNAPSHOT "/model.safetensors", WEIGHTS);
}

static void assert_fetched_at(const char *commit, struct hub_commits *commits) {
    char *folder, *path;
    assert_ok(hub_model_at("owner/name", HUB_WITH_WEIGHTS, commits, &folder, NULL, &error));
    assert_ok(hub_data_at("hf://datasets/owner/name/README.md", commits, &path, NULL, &error));
    cr_assert(strstr(folder, commit) && strstr(path, commit), "%s, %s", folder, path);
    cr_assert(folder_has(folder, "model.safetensors") && path_exists(path));
    free(folder);
    free(path);
}

Test(hub, a_job_keeps_to_its_commits_and_then_moves_no_ref) {
    struct hub_commits commits = {.by_name = json_object()};
    assert_fetched_at(MOCK_COMMIT, &commits);
    cr_assert_str_eq(json_string_value(json_object_get(commits.by_name, "models/owner/name@main")),
                     MOCK_COMMIT);
    hub.commit = MOCK_LATER_COMMIT;
    hub.requests = 0;
    assert_fetched_at(MOCK_COMMIT, &commits);
    cr_assert_eq(hub.requests, 0);
    assert_holds(CACHED "refs/main", MOCK_COMMIT);

    assert_fetched_at(MOCK_LATER_COMMIT, NULL); // another job
    assert_fetched_at(MOCK_COMMIT, &commits);
    assert_holds(CACHED "refs/main", MOCK_LATER_COMMIT);

    assert_ok(folder_remove(scratch_path("home"), &error)); // another host
    assert_fetched_at(MOCK_COMMIT, &commits);
    cr_assert_eq(count_files("home/hub/*/refs"), 0);
    json_decref(commits.by_name);
}

Test(hub, a_job_that_recorded_no_commits_resumes_at_those_of_the_cache) {
    assert_fetched_at(MOCK_COMMIT, NULL);
    hub.commit = MOCK_LATER_COMMIT;
    struct hub_commits commits = {.by_name = json_object(), .resuming = true};
    assert_fetched_at(MOCK_COMMIT, &commits);
    cr_assert_eq(json_object_size(commits.by_name), 2);
    assert_holds(CACHED "refs/main", MOCK_COMMIT);
    json_decref(commits.by_name);
}

Test(hub, fetches_named_chat_templates) {
    hub.files = (struct mock_file[]){{"config.json", "{}", false},
                                     {"additional_chat_templates/tool_use.jinja", "x", false},
                                     {0}};
    assert_ok(fetch_with("owner/name", HUB_WITHOUT_WEIGHTS, NULL));
    assert_holds(SNAPSHOT "/additional_chat_templates/tool_use.jinja", "x");
}

Test(hub, refuses_a_file_of_the_wrong_size) {
    assert_ok(fetch_with("owner/name", HUB_WITHOUT_WEIGHTS, NULL));
    hub.surplus = "!";
    assert_refused(fetch(), "more than the file's 26 bytes");
    hub.surplus = NULL;
    hub.cut_after = 5;
    hub.ignores_ranges = true;
    assert_refused(fetch(), "model.safetensors: the request to the hub failed");
    cr_assert(!path_exists(scratch_path(CACHED WEIGHTS_BLOB)));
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
    assert_ok(
        hub_data_at("hf://datasets/owner/rows@v%2F1/main/train-*.csv", NULL, &path, NULL, &error));
    cr_assert_str_eq(hub.listed, "/api/datasets/owner/rows/revision/v%2F1");
    cr_assert_str_eq(path, scratch_path(formatted("%s/main/train-*.csv", snapshot)));
    free(path);
    cr_assert_eq(hub.downloads, 2);
    assert_holds(formatted("%s/main/train-0.csv", snapshot), "a");
    assert_refused(hub_data_at("hf://datasets/owner/rows/none.csv", NULL, &path, NULL, &error),
                   "has no none.csv");
    assert_refused(hub_data_at("hf://datasets/owner/rows", NULL, &path, NULL, &error),
                   "not the address of a data file");
    setenv("HF_HUB_OFFLINE", "1", 1); // a glob must not quietly match only what is cached
    assert_refused(
        hub_data_at("hf://datasets/owner/rows@v%2F1/main/*.csv", NULL, &path, NULL, &error),
        "main/test.csv: not in the cache");
}

Test(hub, a_glob_reaches_every_depth_in_a_cache_with_any_name) {
    hub.files = (struct mock_file[]){{"data/a.jsonl", "a", false},  {"data/x/y/b.jsonl", "b", true},
                                     {"data/x/c.csv", "c", false},  {"data/.d.jsonl", "d", false},
                                     {"other/e.jsonl", "e", false}, {0}};
    setenv("HF_HOME", scratch_path("exp [v2]"), 1);
    char *path;
    assert_ok(hub_data_at("hf://datasets/owner/rows@refs/convert/parquet/data/**/*.{jsonl,csv}",
                          NULL, &path, NULL, &error));
    cr_assert_str_eq(hub.listed, "/api/datasets/owner/rows/revision/refs%2Fconvert%2Fparquet");
    cr_assert_eq(hub.downloads, 3);
    struct path_list paths = {0};
    assert_ok(glob_find(path, &paths, &error));
    cr_assert_eq(paths.count, 3);
    path_list_free(&paths);
    free(path);
}

Test(hub, a_glob_over_what_another_program_cached_is_not_cut_short_in_silence) {
    const char *address = "hf://datasets/owner/rows/*.csv";
    scratch_file("home/hub/datasets--owner--rows/refs/main", MOCK_COMMIT);
    scratch_file("home/hub/datasets--owner--rows/snapshots/" MOCK_COMMIT "/a.csv", "a");
    setenv("HF_HUB_OFFLINE", "1", 1);
    char *path;
    assert_ok(hub_data_at(address, NULL, &path, NULL, &error));
    free(path);
    scratch_file("home/hub/datasets--owner--rows/trees/" MOCK_COMMIT ".json",
                 "{\"format_version\": 1, \"files\": {\"a.csv\": {}, \"b.csv\": {}}}");
    assert_refused(hub_data_at(address, NULL, &path, NULL, &error), "b.csv: not in the cache");
    assert_said("*.csv is matched against the cached files");
}
