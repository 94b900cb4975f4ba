// Control messages. Each is a type, a request number and a body of typed parts, which the table in
// message.c lays out on the wire. Decoding checks the protocol's version and every length.
#pragma once

#include "common/base/memory.h"
#include "common/control/remote_protocol.h"

// A comment names the member of `struct message` that is the type's body, if it has one.
enum message_type {
    // Start-up: HELLO, CONFIGURE, READY, and where there are collectives JOIN, JOINED.
    MESSAGE_HELLO,     // build
    MESSAGE_CONFIGURE, // configure
    MESSAGE_READY,     // group, which means something from the first rank of one
    MESSAGE_JOIN,      // group
    MESSAGE_JOINED,
    MESSAGE_STOP,
    // The state machine's commands and their replies. The request number is the cycle's id.
    MESSAGE_OPEN, // cycle
    MESSAGE_OPENED,
    MESSAGE_GRANT, // cycle
    MESSAGE_RECALL,
    MESSAGE_RETURNED,
    MESSAGE_CLOSE, // close
    MESSAGE_CLOSED,
    // Work under a lease.
    MESSAGE_GENERATE, // generate
    MESSAGE_CANCEL,   // cancelled
    MESSAGE_PROGRESS, // progress; the request number is the cycle's id
    MESSAGE_PASS,     // pass
    MESSAGE_PASSED,   // passed
    // Files, which a shardd writes. A save goes on beside the cycles, and an export between them.
    MESSAGE_EXPORT,  // export
    MESSAGE_SAVE,    // save
    MESSAGE_FLUSH,   // do nothing else until the save is written
    MESSAGE_WRITTEN, // failures: one if the export or the save has failed
    // From a job's shardd to a replica's, by way of the coordinator but for the bytes in a ring.
    MESSAGE_READ,  // piece, without its bytes
    MESSAGE_PIECE, // piece
    MESSAGE_STORED,
    // A remote's own. It passes all those above on, to or from their `worker`.
    MESSAGE_REGISTER, // remote
    MESSAGE_ASSIGN,   // assignment
    MESSAGE_ASSIGNED,
    MESSAGE_START, // the `worker`
    MESSAGE_KILL,
    MESSAGE_EXITED, // exited
    MESSAGE_PING,
    MESSAGE_HEARTBEATS, // heartbeats
    MESSAGE_SIGNAL,     // signal_number
    MESSAGE_UNASSIGN,   // grace_seconds, which its workers have to exit
    MESSAGE_EXIT,       // exit
    MESSAGE_TYPES
};

// A part of any length. It owns nothing.
#define LIST(type)         \
    struct {               \
        const type *items; \
        int64_t count;     \
    }
// Initialises a LIST from an ARRAY.
#define LIST_OF(array) \
    { (array).items, (int64_t)(array).count }

struct configure_body {
    const struct job *job;
    const struct device_binding *binding;
};

struct generate_body {
    LIST(struct sequence_request) requests;
    LIST(int32_t) tokens; // every request's, one after another
};

struct progress_body {
    const int64_t *version; // of the weights that drew them
    LIST(struct sequence_progress) sequences;
    LIST(struct draw) draws;                  // every sequence's, one after another
    LIST(struct expert_tally) expert_tallies; // of the decoding steps that drew them
};

struct pass_body {
    const struct pass_request *request;
    LIST(int32_t) tokens; // [rows]
    LIST(struct segment) segments;
    LIST(int32_t) sequence_outputs; // how many outputs each sequence has
    LIST(int32_t) output_rows;      // [outputs]
    LIST(int32_t) targets;          // [outputs]: the token whose log-prob is wanted
    LIST(struct term) terms;        // [outputs]
};

struct passed_body {
    const struct pass_result *result;
    LIST(float) outputs; // under LOSS_NONE
};

struct piece_body {
    const struct piece_label *label;
    LIST(char) bytes;
    LIST(char) ring; // on one host, the path of a file that has the bytes instead
};

struct message {
    enum message_type type;
    uint64_t request;         // a reply repeats its request's
    struct process_id worker; // on the way between a remote and its leader
    union {
        LIST(char) build; // baton_build, without its NUL
        struct configure_body configure;
        const struct group_id *group;
        const struct cycle *cycle;
        const struct close_request *close;
        struct generate_body generate;
        LIST(int64_t) cancelled; // the ids of sequences
        struct progress_body progress;
        struct pass_body pass;
        struct passed_body passed;
        const struct export_request *export;
        const struct save_request *save;
        LIST(struct error) failures;
        struct piece_body piece;
        const struct remote_info *remote;
        const struct assignment *assignment;
        const struct worker_exit *exited;
        LIST(struct heartbeat) heartbeats;
        const int32_t *signal_number;
        const double *grace_seconds;
        const struct exit_request *exit;
    };
    void *storage; // of a decoded message's parts
};

enum { MAX_PARTS = 7, MAX_MESSAGE_BYTES = 1 << 30 };

const char *message_name(enum message_type type);

void message_encode(const struct message *message, struct buffer *bytes);
bool message_decode(const void *data, size_t bytes, struct message *message, struct error *error);
void message_free(struct message *message);
