// Control messages. Each is a type, a request number and a few arrays, which the table in message.c
// describes. Decoding checks the protocol's version and every length against that table.
#pragma once

#include "common/base/memory.h"
#include "common/control/posting.h"

enum message_type {
    // Start-up: HELLO, CONFIGURE, READY, and where there are collectives JOIN, JOINED.
    MESSAGE_HELLO,
    MESSAGE_CONFIGURE, // job, seat
    MESSAGE_READY,     // group_id, which means something from rank 0
    MESSAGE_JOIN,      // group_id
    MESSAGE_JOINED,
    MESSAGE_STOP,
    // The state machine's commands and their replies. The request number is the turn's ticket.
    MESSAGE_OPEN, // turn
    MESSAGE_OPENED,
    MESSAGE_GRANT, // turn
    MESSAGE_RECALL,
    MESSAGE_RETURNED,
    MESSAGE_CLOSE, // closing
    MESSAGE_CLOSED,
    // Work within a turn.
    MESSAGE_GENERATE, // sampling, sequence_request[], all their tokens[]
    MESSAGE_CANCEL,   // sequence ids[]
    MESSAGE_PROGRESS, // the version, sequence_progress[], all their draws[]
    MESSAGE_PASS,     // see enum pass_part
    MESSAGE_PASSED,   // pass_result, and under LOSS_NONE the outputs[]
    // Files, which a shardd writes. A save goes on beside the turns, and an export between them.
    MESSAGE_EXPORT,  // export_request
    MESSAGE_SAVE,    // save_request
    MESSAGE_FLUSH,   // do nothing else until the save is written
    MESSAGE_WRITTEN, // error[]: one if the export or the save has failed
    // From a job's shardd to a replica's, by way of the coordinator.
    MESSAGE_READ,  // piece_label
    MESSAGE_PIECE, // piece_label, its bytes[]
    MESSAGE_STORED,
    // An outpost's own. It passes all those above on, to or from their `worker`.
    MESSAGE_INTRODUCE, // introduction
    MESSAGE_POST,      // posting
    MESSAGE_POSTED,
    MESSAGE_START, // the `worker`
    MESSAGE_KILL,
    MESSAGE_ENDED, // ending
    MESSAGE_PING,
    MESSAGE_VITALS,  // vitals[]
    MESSAGE_SIGNAL,  // its number
    MESSAGE_RELIEVE, // the posting is over; the seconds that its workers have to exit
    MESSAGE_DISMISS, // farewell
    MESSAGE_TYPES
};

enum pass_part {
    PASS_REQUEST,
    PASS_TOKENS,      // int32_t [rows]
    PASS_SEGMENTS,    // struct segment []
    PASS_SEQUENCES,   // int32_t []: how many outputs each sequence has
    PASS_OUTPUT_ROWS, // int32_t [outputs]
    PASS_TARGETS,     // int32_t [outputs]: the token whose log-prob is wanted
    PASS_TERMS,       // struct term [outputs]
    MAX_PARTS
};

struct part {
    const void *items;
    int64_t count;
};

#define ONE(item) ((struct part){(item), 1})
#define ALL_OF(array) ((struct part){(array).items, (int64_t)(array).count})

struct message {
    enum message_type type;
    uint64_t request;         // a reply repeats its request's
    struct process_id worker; // on the way between an outpost and its leader
    struct part parts[MAX_PARTS];
    void *storage; // of a decoded message's parts
};

enum { MAX_MESSAGE_BYTES = 1 << 30 };

const char *message_name(enum message_type type);

void message_encode(const struct message *message, struct buffer *bytes);
bool message_decode(const void *data, size_t bytes, struct message *message, struct error *error);
void message_free(struct message *message);
