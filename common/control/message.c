// The table of messages, and their form on the wire: a header, then each part padded to 8 bytes.
#include "common/control/message.h"

#include <string.h>

#include "common/base/number.h"

enum { PROTOCOL = 0x4e544200 + 1 }; // "BTN", and the version

struct header {
    uint32_t protocol, type;
    uint64_t request;
    struct process_id worker;
    int32_t zero;
    int64_t counts[MAX_PARTS];
};

struct part_form {
    int64_t item_bytes; // 0 past the message's last part
    bool single;
};

// clang-format off
#define A(type) {sizeof(type), true}
#define MANY(type) {sizeof(type), false}

static const struct {
    const char *name;
    struct part_form parts[MAX_PARTS];
} forms[MESSAGE_TYPES] = {
    [MESSAGE_HELLO]     = {.name = "hello"},
    [MESSAGE_CONFIGURE] = {"configure", {A(struct job), A(struct seat)}},
    [MESSAGE_READY]     = {"ready", {A(struct group_id)}},
    [MESSAGE_JOIN]      = {"join", {A(struct group_id)}},
    [MESSAGE_JOINED]    = {.name = "joined"},
    [MESSAGE_STOP]      = {.name = "stop"},
    [MESSAGE_OPEN]      = {"open", {A(struct turn)}},
    [MESSAGE_OPENED]    = {.name = "opened"},
    [MESSAGE_GRANT]     = {"grant", {A(struct turn)}},
    [MESSAGE_RECALL]    = {.name = "recall"},
    [MESSAGE_RETURNED]  = {.name = "returned"},
    [MESSAGE_CLOSE]     = {"close", {A(struct closing)}},
    [MESSAGE_CLOSED]    = {.name = "closed"},
    [MESSAGE_GENERATE]  = {"generate", {A(struct sampling), MANY(struct sequence_request), MANY(int32_t)}},
    [MESSAGE_CANCEL]    = {"cancel", {MANY(int64_t)}},
    [MESSAGE_PROGRESS]  = {"progress", {A(int64_t), MANY(struct sequence_progress), MANY(struct draw)}},
    [MESSAGE_PASS]      = {"pass", {A(struct pass_request), MANY(int32_t), MANY(struct segment),
                                    MANY(int32_t), MANY(int32_t), MANY(int32_t), MANY(struct term)}},
    [MESSAGE_PASSED]    = {"passed", {A(struct pass_result), MANY(float)}},
    [MESSAGE_EXPORT]    = {"export", {A(struct export_request)}},
    [MESSAGE_SAVE]      = {"save", {A(struct save_request)}},
    [MESSAGE_FLUSH]     = {.name = "flush"},
    [MESSAGE_WRITTEN]   = {"written", {MANY(struct error)}},
    [MESSAGE_READ]      = {"read", {A(struct piece_label)}},
    [MESSAGE_PIECE]     = {"piece", {A(struct piece_label), MANY(char)}},
    [MESSAGE_STORED]    = {.name = "stored"},
    [MESSAGE_INTRODUCE] = {"introduce", {A(struct introduction)}},
    [MESSAGE_POST]      = {"post", {A(struct posting)}},
    [MESSAGE_POSTED]    = {.name = "posted"},
    [MESSAGE_START]     = {.name = "start"},
    [MESSAGE_KILL]      = {.name = "kill"},
    [MESSAGE_ENDED]     = {"ended", {A(struct ending)}},
    [MESSAGE_PING]      = {.name = "ping"},
    [MESSAGE_VITALS]    = {"vitals", {MANY(struct vitals)}},
    [MESSAGE_SIGNAL]    = {"signal", {A(int32_t)}},
    [MESSAGE_RELIEVE]   = {"relieve", {A(double)}},
    [MESSAGE_DISMISS]   = {"dismiss", {A(struct farewell)}},
};
// clang-format on

const char *message_name(enum message_type type) {
    return forms[type].name;
}

static bool count_fits(struct part_form form, int64_t count) {
    if (form.single)
        return count == 1;
    return count >= 0 && count <= (form.item_bytes ? MAX_MESSAGE_BYTES / form.item_bytes : 0);
}

void message_encode(const struct message *message, struct buffer *bytes) {
    struct header header = {PROTOCOL, message->type, message->request, message->worker, 0, {0}};
    for (int i = 0; i < MAX_PARTS; i++)
        header.counts[i] = message->parts[i].count;
    buffer_append(bytes, &header, sizeof header);
    for (int i = 0; i < MAX_PARTS; i++) {
        struct part_form form = forms[message->type].parts[i];
        INVARIANT(count_fits(form, header.counts[i]));
        int64_t size = header.counts[i] * form.item_bytes;
        buffer_append(bytes, message->parts[i].items, size);
        buffer_append(bytes, (const char[8]){0}, round_up(size, 8) - size);
    }
}

bool message_decode(const void *data, size_t bytes, struct message *message, struct error *error) {
    struct header header;
    if (bytes < sizeof header)
        return error_set(error, "a message of %zu bytes is too short", bytes);
    memcpy(&header, data, sizeof header);
    if (header.protocol != PROTOCOL || header.type >= MESSAGE_TYPES) {
        error_set(error, "a message is not in this version's protocol");
        return error_hint(error, "all the programs of a job must come from one build of Baton");
    }

    int64_t offsets[MAX_PARTS], end = sizeof header;
    for (int i = 0; i < MAX_PARTS; i++) {
        struct part_form form = forms[header.type].parts[i];
        if (!count_fits(form, header.counts[i]))
            return error_set(error, "a %s message has a bad count", forms[header.type].name);
        offsets[i] = end;
        end += round_up(header.counts[i] * form.item_bytes, 8);
    }
    if ((size_t)end != bytes)
        return error_set(error, "a %s message has a bad length", forms[header.type].name);

    char *storage = memory_copy(data, bytes); // for the alignment
    *message = (struct message){.type = header.type,
                                .request = header.request,
                                .worker = header.worker,
                                .storage = storage};
    for (int i = 0; i < MAX_PARTS; i++)
        message->parts[i] = (struct part){storage + offsets[i], header.counts[i]};
    return true;
}

void message_free(struct message *message) {
    free(message->storage);
    message->storage = NULL;
}
