// The inside of the engine, which only this folder sees.
#pragma once

#include "coordinator/engine/engine.h"
#include "coordinator/engine/replica.h"

// A SAVE or an EXPORT.
struct file_request {
    uint64_t number;
    int32_t awaited; // shardds
    struct event_handler on_written;
};

struct engine {
    struct engine_options options;
    enum engine_health health;
    char *log_folder;
    struct rendezvous rendezvous;
    struct board *board;
    struct channel channel;

    struct supervisor supervisor;
    struct worker_group workers;
    int64_t
        *failures;  // by worker_number: deaths since it drew a token or its role completed a cycle
    bool assembled; // every node has come, and the workers may start
    bool started;   // they all have, and attachments may
    struct replica *replicas[MAX_REPLICAS];

    struct machine machine;
    bool fault_points_off;
    uint64_t uncounted_cycles; // that were opened while they were
    struct close_request close_request;
    struct file_request files;
    struct message_handler handlers[MESSAGE_TYPES];
};
