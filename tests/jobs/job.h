// Runs real jobs. Whatever these functions return lasts until the test ends; whatever goes wrong in
// them fails the test.
//
// A test's jobs share its scratch folder, where all their relative paths start: `models` is
// tests/fixtures/models, `data` is tests/fixtures/jobs, and a job named "sft" writes to `sft`.
#pragma once

#include <jansson.h>
#include <sys/types.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "tests/support/support.h"

// Tells a hang from a slow machine; it measures nothing.
#ifdef __SANITIZE_ADDRESS__
enum { DEADLINE_SECONDS = 600 };
#else
enum { DEADLINE_SECONDS = 120 };
#endif

// Polls until `condition` holds.
#define await(condition)                                                                \
    for (double deadline_ = clock_now() + DEADLINE_SECONDS; !(condition); usleep(5000)) \
    cr_assert(clock_now() < deadline_, "waited in vain for %s", #condition)

// Defines a test for each folder of tests/fixtures/models, which calls function(FOLDER).
#define TEST_EACH_ARCHITECTURE(function)      \
    TEST_WITH(function, opt, "opt")           \
    TEST_WITH(function, opt_350m, "opt-350m") \
    TEST_WITH(function, bloom, "bloom")       \
    TEST_WITH(function, gpt2, "gpt2")         \
    TEST_WITH(function, llama, "llama")       \
    TEST_WITH(function, mistral, "mistral")   \
    TEST_WITH(function, qwen2, "qwen2")       \
    TEST_WITH(function, qwen3, "qwen3")

struct job {
    const char *name;
    const char *arguments[64]; // of the coordinator
    int argument_count;
    pid_t pid;  // of the coordinator, which leads a process group
    int status; // as a shell reports it, or -1 while it runs
    double started;
    char board[256]; // its file in /dev/shm, once that has been seen
};

// Makes `models` and `data`, unless they are there. Making a job or reading a model does it.
void link_fixtures(void);

// Writes a run.json, from JSON with ' for each ". `output_dir` and "device": "cpu" are added.
struct job *job_new(const char *name, const char *format, ...) PRINTF_LIKE(2);
struct job *job_from_json(const char *name, json_t *config);
// Adds a --set for each word of "KEY=VALUE KEY=VALUE", again with ' for ".
struct job *job_set(struct job *job, const char *format, ...) PRINTF_LIKE(2);
struct job *job_argument(struct job *job, const char *argument);

// A job that has ended can be started again.
struct job *job_start(struct job *job);
bool job_ended(struct job *job);
int job_wait(struct job *job); // returns the status, once nothing of the job is left behind
// Starts and waits, and expects success, or `status` with `text` on standard error.
struct job *job_run(struct job *job);
void job_fails(struct job *job, int status, const char *text);

// Of the latest start.
const char *job_stdout(const struct job *job);
const char *job_stderr(const struct job *job);

// What `--plan` prints for a job, which can be run afterwards.
const char *job_plan(const struct job *job);
double number_after(const char *text, const char *label); // which must be in it

const char *job_path(const struct job *job, const char *relative); // within `output_dir`
// An array of the whole lines that `kind`.jsonl has so far: "metrics", "samples", "eval", "events".
json_t *job_lines(const struct job *job, const char *kind);
json_t *job_line(const struct job *job, const char *kind, int index); // -1 is the last
// Returns once metrics.jsonl has that many lines. The job must not end before.
void job_await_step(struct job *job, size_t step);

json_t *job_inspect(const struct job *job);                 // what `inspect --json` prints
pid_t job_process(const struct job *job, const char *name); // such as "gend.0"; 0 if it has none
void job_signal(const struct job *job, const char *name, int signal_number);

// Members that must be there.
double number_at(const json_t *object, const char *key);
const char *text_at(const json_t *object, const char *key);

json_t *kept_json(json_t *value);        // releases it when the test ends
void *kept(void *block);                 // frees it then
const char *file_text(const char *path); // empty if there is no such file
