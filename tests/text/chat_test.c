// Finding the assistant's turns under templates of each shape.
#include "tests/text/fixtures.h"
#include "tests/text/render.h"

#define EACH(body) "{% for m in messages %}" body "{% endfor %}"
#define PROMPT(header) "{% if add_generation_prompt %}" header "{% endif %}"
#define TAGGED(content) EACH("<|im_start|>{{ m.role }}\n" content "<|im_end|>\n")
#define CHATML TAGGED("{{ m.content }}") PROMPT("<|im_start|>assistant\n")

// Keeps a thought only in the last turn, as Qwen3's template does.
#define THINKING(prompt_end)                                                    \
    TAGGED("{% set parts = m.content.split('</think>') %}"                      \
           "{% if loop.last and m.role == 'assistant' and parts | length == 1 " \
           "%}<think></think>{% endif %}"                                       \
           "{{ m.content if loop.last else parts[-1] }}")                       \
    PROMPT("<|im_start|>assistant\n" prompt_end)

// Moves the system message into the last user turn, and has no header for the assistant.
#define INSTRUCTIONS                                                                            \
    "{{ bos_token }}" EACH("{% if m.role == 'user' %}[INST] {{ 'SYSTEM' if loop.revindex <= 2 " \
                           "}}{{ m.content }}[/INST]"                                           \
                           "{% else %}{{ m.content + eos_token }}{% endif %}")

// The turns alternate, and the user has the first.
static json_t *conversation(const char *const contents[4]) {
    json_t *messages = json_array();
    for (size_t index = 0; index < 4; index++)
        json_array_append_new(messages,
                              json_pack("{ssss}", "role", index % 2 ? "assistant" : "user",
                                        "content", contents[index]));
    return messages;
}

static const struct turn_case {
    const char *style, *template;
    const char *contents[4];
    const char *turns[2];
} cases[] = {
    {"qwen2", CHATML, {"hi", "cat", "more", "mat"}, {"cat<|im_end|>", "mat<|im_end|>"}},
    {"qwen2", CHATML, {"a", "a", "a", ""}, {"a<|im_end|>", "<|im_end|>"}},
    {"qwen2",
     CHATML,
     {"<|im_start|>assistant\nx", "a<|im_end|>b", "q", "\xef\xbc\x81"},
     {"a<|im_end|>b<|im_end|>", "\xef\xbc\x81<|im_end|>"}},
    {"qwen2",
     THINKING(""),
     {"q", "<think>a</think>one", "r", "<think>b</think>two"},
     {"one<|im_end|>", "<think>b</think>two<|im_end|>"}},
    {"qwen2",
     THINKING(""),
     {"q", "one", "r", "two"},
     {"one<|im_end|>", "<think></think>two<|im_end|>"}},
    {"qwen2",
     THINKING("<think></think>"),
     {"<|im_start|>assistant\n<think></think>", "<b>", "r", "two"},
     {"<b><|im_end|>", "two<|im_end|>"}},
    {"qwen2",
     TAGGED("{% if m.role == 'user' %}{{ m.content }}{% else %}{% generation %}{{ m.content }}{% "
            "endgeneration %}{% endif %}"),
     {"q", "one", "r", "two"},
     {"one", "two"}},
    {"qwen2",
     EACH("{{ m.content }}{{ '<|endoftext|>' if loop.last else '<|im_end|>' }}"),
     {"q", "one", "r", "two"},
     {"one<|im_end|>", "two<|endoftext|>"}},
    {"mistral", INSTRUCTIONS, {"q", "cat", "r", "mat"}, {"cat</s>", "mat</s>"}},
    {"gpt2", CHATML, {"hi", "cat", "more", "mat"}, {"cat<|im_end|>", "mat<|im_end|>"}},
    {"gpt2",
     EACH("{{ m.role }}:{{ m.content }}\n\n") PROMPT("assistant:"),
     {"q", "cat", "r", "mat"},
     {"cat", "mat"}},
};

static void check_case(size_t index) {
    struct error error;
    const struct turn_case *test = &cases[index];
    struct tokenizer *tokenizer =
        must_open(fixture_folder(test->style),
                  &(struct tokenizer_overrides){.chat_template = test->template});
    json_t *messages = conversation(test->contents);
    struct chat_encoding chat = {0};
    struct encoding whole = {0};
    struct buffer text = {0};
    assert_ok(chat_encode(tokenizer, &(struct chat_request){.messages = messages}, &chat, &error));
    assert_ok(chat_render(tokenizer, messages, CHAT_COMPLETE, &text, &error));
    assert_ok(tokenizer_encode(tokenizer, text.data, text.bytes, ENCODE_PLAIN, &whole, &error));
    cr_assert_eq(chat.ids.count, whole.ids.count, "case %zu", index);
    cr_expect_arr_eq(chat.ids.items, whole.ids.items, whole.ids.count * sizeof(int32_t));
    cr_assert_eq(chat.turns.count, 2, "case %zu", index);
    for (int32_t at = 0; at < 2; at++) {
        const struct chat_turn *turn = &chat.turns.items[at];
        text.bytes = 0;
        tokenizer_decode(tokenizer, chat.ids.items + turn->start, turn->end - turn->start,
                         DECODE_KEEP_SPECIAL, &text);
        cr_expect_str_eq(text.data, test->turns[at], "case %zu: \"%s\"", index, text.data);
        cr_expect_eq(turn->message, 2 * at + 1);
    }
    struct chat_request prompt = {.messages = messages, .ending = CHAT_PROMPT};
    assert_ok(chat_encode(tokenizer, &prompt, &chat, &error));
    cr_expect_eq(chat.turns.count, 0);
    buffer_free(&text);
    encoding_free(&whole);
    chat_encoding_free(&chat);
    json_decref(messages);
    tokenizer_close(tokenizer);
}

Test(chat, finds_the_turns_in_the_conversation_rendered_once) {
    for (size_t index = 0; index < COUNT_OF(cases); index++)
        check_case(index);
}

Test(chat, says_why_it_cannot_encode) {
    static const char *const faults[][3] = {
        {NULL, "[{\"role\": \"user\"}]", "has no chat template"},
        {"{% extends 'a' %}", "[{\"role\": \"user\"}]",
         "chat_template: line 1: the tag \"extends\""},
        {CHATML, "[]", "at least one message"},
        {CHATML, "[{\"role\": \"user\"}, \"hello\"]", "message 2 has no \"role\""},
        {"{% for m in messages[::-1] %}{{ m.content }}{% endfor %}",
         "[{\"role\": \"assistant\", \"content\": \"a\"}, {\"role\": \"assistant\", \"content\": "
         "\"b\"}]",
         "cannot tell which tokens message 2 has"},
    };
    for (size_t index = 0; index < COUNT_OF(faults); index++) {
        struct error error;
        struct tokenizer_overrides overrides = {.chat_template = faults[index][0]};
        struct tokenizer *tokenizer = must_open(fixture_folder("qwen2"), &overrides);
        cr_expect_eq(chat_has_template(tokenizer), faults[index][0] != NULL);
        json_t *messages = json_loads(faults[index][1], 0, NULL);
        struct chat_encoding chat = {0};
        assert_refused(
            chat_encode(tokenizer, &(struct chat_request){.messages = messages}, &chat, &error),
            faults[index][2]);
        chat_encoding_free(&chat);
        json_decref(messages);
        tokenizer_close(tokenizer);
    }
}

// One rendering for each turn would take a quarter of an hour.
Test(chat, finds_the_turns_of_a_very_long_conversation) {
    enum { EXCHANGES = 15000 };
    struct error error;
    struct tokenizer *tokenizer =
        must_open(fixture_folder("qwen2"), &(struct tokenizer_overrides){.chat_template = CHATML});
    json_t *messages = json_array(), *four = conversation((const char *[]){"a", "b", "b", "a"});
    for (int count = 0; count < EXCHANGES; count += 2)
        json_array_extend(messages, four);
    struct chat_encoding chat = {0};
    assert_ok(chat_encode(tokenizer, &(struct chat_request){.messages = messages}, &chat, &error));
    cr_assert_eq(chat.turns.count, EXCHANGES);
    for (size_t index = 0; index < EXCHANGES; index++) {
        const int32_t *turn = chat.ids.items + chat.turns.items[index].start;
        cr_assert(turn[0] == tokenizer_find(tokenizer, index % 2 ? "a" : "b") &&
                  turn[1] == tokenizer_find(tokenizer, "<|im_end|>") &&
                  chat.turns.items[index].end == chat.turns.items[index].start + 2);
    }
    chat_encoding_free(&chat);
    json_decref(four);
    json_decref(messages);
    tokenizer_close(tokenizer);
}

Test(chat, a_clock_that_is_set_reads_the_same_on_any_day_and_in_any_zone) {
    static const char *const zones[] = {"WEST12", "EAST-12"};
    json_t *messages = conversation((const char *[]){"a", "b", "c", "d"});
    int64_t now[2];
    for (size_t index = 0; index < COUNT_OF(zones); index++) {
        setenv("TZ", zones[index], 1);
        tzset();
        now[index] = chat_clock_now();
        struct error error;
        struct buffer text = {0};
        struct tokenizer_overrides dated = {.chat_template = "{{ strftime_now('%d %b %Y %H') }}"};
        struct tokenizer *tokenizer = must_open(fixture_folder("qwen2"), &dated);
        chat_set_clock(tokenizer, 1000000000);
        assert_ok(chat_render(tokenizer, messages, CHAT_PROMPT, &text, &error));
        cr_expect_str_eq(text.data, "09 Sep 2001 01");
        buffer_free(&text);
        tokenizer_close(tokenizer);
    }
    cr_expect_eq((now[1] - now[0]) / 3600, 24);
    json_decref(messages);
}
