// The table of messages, and their form on the wire: a header, then each part padded to 8 bytes.
#include "common/control/message.h"

#include <string.h>

#include "common/base/number.h"

enum { PROTOCOL = 0x4e544200 + 2 }; // "BTN", and the version

struct header {
    uint32_t protocol, type;
    uint64_t request;
    struct process_id worker;
    int32_t zero;
    int64_t counts[MAX_PARTS];
};

// Where a part lies in `struct message`: a pointer to one item, or a LIST.
struct part_form {
    int64_t item_bytes; // 0 past the message's last part
    size_t items_offset;
    size_t count_offset; // 0 for one item
};

// clang-format off
#define AT(member) offsetof(struct message, member)
#define ITEM_BYTES(pointer) sizeof(__typeof__(*((struct message *)NULL)->pointer))
#define ONE(member) {ITEM_BYTES(member), AT(member), 0}
// NOLINTNEXTLINE(bugprone-macro-parentheses): it is the name of a member
#define MANY(member) {ITEM_BYTES(member.items), AT(member.items), AT(member.count)}

static const struct {
    const char *name;
    struct part_form parts[MAX_PARTS];
} forms[MESSAGE_TYPES] = {
    [MESSAGE_HELLO]      = {"hello", {MANY(build)}},
    [MESSAGE_CONFIGURE]  = {"configure", {ONE(configure.job), ONE(configure.binding)}},
    [MESSAGE_READY]      = {"ready", {ONE(group)}},
    [MESSAGE_JOIN]       = {"join", {ONE(group)}},
    [MESSAGE_JOINED]     = {.name = "joined"},
    [MESSAGE_STOP]       = {.name = "stop"},
    [MESSAGE_OPEN]       = {"open", {ONE(cycle)}},
    [MESSAGE_OPENED]     = {.name = "opened"},
    [MESSAGE_GRANT]      = {"grant", {ONE(cycle)}},
    [MESSAGE_RECALL]     = {.name = "recall"},
    [MESSAGE_RETURNED]   = {.name = "returned"},
    [MESSAGE_CLOSE]      = {"close", {ONE(close)}},
    [MESSAGE_CLOSED]     = {.name = "closed"},
    [MESSAGE_GENERATE]   = {"generate", {MANY(generate.requests), MANY(generate.tokens)}},
    [MESSAGE_CANCEL]     = {"cancel", {MANY(cancelled)}},
    [MESSAGE_PROGRESS]   = {"progress", {ONE(progress.version), MANY(progress.sequences),
                                         MANY(progress.draws), MANY(progress.expert_tallies)}},
    [MESSAGE_PASS]       = {"pass", {ONE(pass.request), MANY(pass.tokens), MANY(pass.segments),
                                     MANY(pass.sequence_outputs), MANY(pass.output_rows),
                                     MANY(pass.targets), MANY(pass.terms)}},
    [MESSAGE_PASSED]     = {"passed", {ONE(passed.result), MANY(passed.outputs)}},
    [MESSAGE_EXPORT]     = {"export", {ONE(export)}},
    [MESSAGE_SAVE]       = {"save", {ONE(save)}},
    [MESSAGE_FLUSH]      = {.name = "flush"},
    [MESSAGE_WRITTEN]    = {"written", {MANY(failures)}},
    [MESSAGE_READ]       = {"read", {ONE(piece.label), MANY(piece.ring)}},
    [MESSAGE_PIECE]      = {"piece", {ONE(piece.label), MANY(piece.bytes), MANY(piece.ring)}},
    [MESSAGE_STORED]     = {.name = "stored"},
    [MESSAGE_REGISTER]   = {"register", {ONE(remote)}},
    [MESSAGE_ASSIGN]     = {"assign", {ONE(assignment)}},
    [MESSAGE_ASSIGNED]   = {.name = "assigned"},
    [MESSAGE_START]      = {.name = "start"},
    [MESSAGE_KILL]       = {.name = "kill"},
    [MESSAGE_EXITED]     = {"exited", {ONE(exited)}},
    [MESSAGE_PING]       = {.name = "ping"},
    [MESSAGE_HEARTBEATS] = {"heartbeats", {MANY(heartbeats)}},
    [MESSAGE_SIGNAL]     = {"signal", {ONE(signal_number)}},
    [MESSAGE_UNASSIGN]   = {"unassign", {ONE(grace_seconds)}},
    [MESSAGE_EXIT]       = {"exit", {ONE(exit)}},
};
// clang-format on

const char *message_name(enum message_type type) {
    return forms[type].name;
}

struct part {
    const void *items;
    int64_t count;
};

static struct part part_of(const struct message *message, struct part_form form) {
    struct part part = {.count = form.item_bytes != 0};
    if (form.item_bytes)
        memcpy(&part.items, (const char *)message + form.items_offset, sizeof part.items);
    if (form.count_offset)
        memcpy(&part.count, (const char *)message + form.count_offset, sizeof part.count);
    return part;
}

static void set_part(struct message *message, struct part_form form, struct part part) {
    if (form.item_bytes)
        memcpy((char *)message + form.items_offset, &part.items, sizeof part.items);
    if (form.count_offset)
        memcpy((char *)message + form.count_offset, &part.count, sizeof part.count);
}

static bool count_fits(struct part_form form, int64_t count) {
    if (!form.item_bytes)
        return count == 0;
    if (!form.count_offset)
        return count == 1;
    return count >= 0 && count <= MAX_MESSAGE_BYTES / form.item_bytes;
}

void message_encode(const struct message *message, struct buffer *bytes) {
    const struct part_form *parts = forms[message->type].parts;
    struct header header = {PROTOCOL, message->type, message->request, message->worker, 0, {0}};
    for (int i = 0; i < MAX_PARTS; i++)
        header.counts[i] = part_of(message, parts[i]).count;
    buffer_append(bytes, &header, sizeof header);
    for (int i = 0; i < MAX_PARTS; i++) {
        struct part part = part_of(message, parts[i]);
        INVARIANT(count_fits(parts[i], part.count));
        int64_t size = part.count * parts[i].item_bytes;
        buffer_append(bytes, part.items, size);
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
        set_part(message, forms[header.type].parts[i],
                 (struct part){storage + offsets[i], header.counts[i]});
    return true;
}

void message_free(struct message *message) {
    free(message->storage);
    message->storage = NULL;
}
