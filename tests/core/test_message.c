// Every type of message survives the wire, and is refused when it is cut, lengthened or miscounted.
#include "common/control/message.h"
#include "tests/support/support.h"

struct header {
    uint32_t protocol, type;
    uint64_t request;
    int32_t worker[4];
    int64_t counts[MAX_PARTS];
};

enum { ROOM = 1 << 20 };

// Finds, from the decoder alone, the shortest message of a type and then the one with three items
// in every array. The caller frees it.
static struct buffer fullest_message(enum message_type type) {
    struct error error;
    struct buffer hello = {0}, bytes = {0};
    message_encode(&(struct message){.type = MESSAGE_HELLO, .request = 77}, &hello);
    cr_assert_eq(hello.bytes, sizeof(struct header));
    struct header *header = memory_new(ROOM, 1);
    for (size_t i = 0; i < ROOM; i++)
        ((char *)header)[i] = (char)(i % 251);
    memcpy(header, hello.data, hello.bytes);
    header->type = type;

    // A bad count is reported before a bad length.
    struct message message = {0};
    for (int singles = 0; singles <= MAX_PARTS; singles++) {
        for (int part = 0; part < MAX_PARTS; part++)
            header->counts[part] = part < singles;
        cr_assert(!message_decode(header, ROOM, &message, &error));
        if (!strstr(error.message, "bad count"))
            break;
    }
    for (int part = 0; part < MAX_PARTS; part++) {
        int64_t least = header->counts[part];
        header->counts[part] = 3;
        message_decode(header, ROOM, &message, &error);
        header->counts[part] = strstr(error.message, "bad count") ? least : 3;
    }
    size_t length = sizeof *header;
    while (length < ROOM && !message_decode(header, length, &message, &error))
        length += 8;
    cr_assert(length < ROOM, "no %s message is accepted", message_name(type));
    message_encode(&message, &bytes);
    cr_assert(bytes.bytes == length && memcmp(bytes.data, header, sizeof *header) == 0);
    message_free(&message);
    buffer_free(&hello);
    free(header);
    return bytes;
}

Test(message, parts_arrive_whole_and_aligned) {
    struct error error;

    struct sequence_request requests[] = {{.id = 1, .limit = 9}, {.id = 2, .sampling.top_k = 5}};
    int32_t tokens[] = {7, 8, 9};
    struct buffer bytes = {0};
    buffer_append(&bytes, "?", 1);
    message_encode(
        &(struct message){MESSAGE_GENERATE, 42, .generate = {{requests, 2}, {tokens, 3}}}, &bytes);
    struct message message;
    assert_ok(message_decode(bytes.data + 1, bytes.bytes - 1, &message, &error));
    buffer_free(&bytes);
    cr_assert(message.type == MESSAGE_GENERATE && message.request == 42);
    struct generate_body body = message.generate;
    cr_assert(body.requests.count == 2 && (uintptr_t)body.requests.items % 8 == 0);
    cr_assert(body.tokens.count == 3 && (uintptr_t)body.tokens.items % 8 == 0);
    cr_assert(body.requests.items[0].limit == 9 && body.requests.items[1].sampling.top_k == 5);
    cr_assert_arr_eq(body.tokens.items, tokens, sizeof tokens);
    message_free(&message);
}

Test(message, every_other_length_is_refused) {
    struct error error;
    for (enum message_type type = 0; type < MESSAGE_TYPES; type++) {
        struct buffer bytes = fullest_message(type);
        size_t whole = bytes.bytes, accepted = 0;
        buffer_append(&bytes, (const char[16]){0}, 16);
        for (size_t length = 0; length <= bytes.bytes; length++)
            accepted +=
                length != whole && message_decode(bytes.data, length, &(struct message){0}, &error);
        cr_assert_eq(accepted, 0, "%s", message_name(type));
        buffer_free(&bytes);
    }
}

// The large ones give the right length if they are multiplied in 32 or 64 bits.
Test(message, every_bad_count_is_refused) {
    const int64_t changes[] = {-8, -3, 8, 1LL << 30, 1LL << 32, 1LL << 61, 1LL << 62, INT64_MIN};
    struct error error;
    for (enum message_type type = 0; type < MESSAGE_TYPES; type++) {
        struct buffer bytes = fullest_message(type);
        int64_t *counts = ((struct header *)bytes.data)->counts;
        for (int part = 0; part < MAX_PARTS; part++) {
            int64_t right = counts[part];
            for (size_t i = 0; i < COUNT_OF(changes); i++) {
                counts[part] = right + changes[i];
                INVARIANT(!message_decode(bytes.data, bytes.bytes, &(struct message){0}, &error));
            }
            counts[part] = right;
        }
        cr_assert(strstr(error.message, message_name(type)));
        buffer_free(&bytes);
    }
}

Test(message, another_protocol_or_an_unknown_type_is_refused) {
    struct error error;
    struct message message;
    struct buffer bytes = fullest_message(MESSAGE_STOP);
    struct header *header = (struct header *)bytes.data;
    header->type = MESSAGE_TYPES;
    assert_refused(message_decode(header, bytes.bytes, &message, &error), "protocol");
    header->type = MESSAGE_STOP;
    header->protocol++;
    assert_refused(message_decode(header, bytes.bytes, &message, &error), "protocol");
    buffer_free(&bytes);
}

static struct buffer encoded_over(int filling) {
    struct sequence_progress progress;
    memset(&progress, filling, sizeof progress);
    progress.id = progress.position = progress.draw_count = progress.cached_tokens = 1;
    progress.finished = true;
    struct error error;
    memset(&error, filling, sizeof error);
    error_set(&error, "short");
    struct buffer bytes = {0};
    message_encode(&(struct message){MESSAGE_PROGRESS, .progress = {&(int64_t){0}, {&progress, 1}}},
                   &bytes);
    message_encode(&(struct message){MESSAGE_WRITTEN, .failures = {&error, 1}}, &bytes);
    return bytes;
}

Test(message, what_memory_held_before_is_not_sent) {

    struct buffer clean = encoded_over(0), used = encoded_over(0xab);
    cr_assert_arr_eq(used.data, clean.data, clean.bytes);
    buffer_free(&clean);
    buffer_free(&used);
}
