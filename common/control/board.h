// The status board: POSIX shm in which each process writes its own part and no other. Reading it
// asks nothing of anyone, so it tells the truth about a job that is stuck. Only the counters are
// atomic; a reader may catch a text in mid-change, and never acts on one.
#pragma once

#include <jansson.h>
#include <stdatomic.h>

#include "common/control/process.h"
#include "common/job/requests.h"

enum { NOTE_BYTES = 32 };

// Written by the worker; or by the coordinator, from the reports of a remote that runs it.
struct board_slot {
    _Atomic uint64_t beats;       // the process is running, if only to wait
    _Atomic uint64_t progress;    // it is getting work done
    char activity[NOTE_BYTES];    // empty while it has no work
    char waiting_for[NOTE_BYTES]; // empty unless it is blocked
    model_set leased;
    struct error failure; // why it exited, if it chose to
};

// Written by the coordinator.
struct board_process {
    int32_t pid; // 0 while there is none
    int32_t restarts;
    char host[HOST_BYTES]; // empty on the coordinator's
};

struct board_worker {
    struct board_process process;
    struct board_slot slot;
};

struct board_model {
    char name[NAME_BYTES], state[16];
    int64_t version;
    int64_t bytes, gathered_bytes; // of weights, on each rank
    bool on_host;
};

struct board_overview {
    int32_t pid;
    char task[16], phase[16];
    int64_t step, steps;
    int32_t ranks, node_ranks, devices;
    enum device_kind device;
    int32_t model_count;
    struct board_model models[MAX_MODELS];
    int64_t region_bytes[REGION_COUNT];
};

struct board {
    uint64_t format;
    int32_t worker_count;
    struct board_overview overview;
    struct board_worker workers[]; // by worker_number
};

struct board *board_create(const char *name, int32_t ranks, struct error *error);
struct board *board_open(const char *name, enum access access, struct error *error);
void board_close(struct board *board); // takes NULL, and leaves the name

// What `inspect --json` prints.
json_t *board_to_json(const struct board *board, bool running);
