// The bodies of the messages between a job's leader and its remotes.
//
// A remote runs some of the job's workers where the leader cannot: it is the `coordinator` of a
// further node, or a `gend --attach`. It starts and kills them as it is told, passes on their
// messages, and reports how they are. It decides nothing.
#pragma once

#include "common/control/board.h"

enum { BUILD_BYTES = 48 };

// No padding, as in requests.h.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"

struct remote_info {
    char build[BUILD_BYTES];
    char host[HOST_BYTES];
    int32_t pid;
    int32_t node, nodes;           // NONE for an attachment
    int32_t device;                // the first that it will use
    struct device_info devices[2]; // by device_kind
    struct error gpu_trouble;      // why it has none, if there is more to say than that
};

// A remote's work for one start of one job.
struct assignment {
    int32_t first_rank, ranks;
    char log_folder[PATH_MAX]; // empty to leave the workers its own standard error
};

// A running worker's slot of the remote's board.
struct heartbeat {
    struct process_id id;
    int32_t pid;
    model_set leased;
    int32_t zero;
    uint64_t beats, progress;
    char activity[NOTE_BYTES], waiting_for[NOTE_BYTES];
};

struct worker_exit {
    int32_t status; // from waitpid
    struct error failure;
};

enum { RECONNECT = -1 }; // in place of an exit status

struct exit_request {
    int32_t status;
    struct error reason;
};

#pragma GCC diagnostic pop

// Ends a text that has come from another process.
#define TERMINATE(text) ((text)[sizeof(text) - 1] = '\0')
