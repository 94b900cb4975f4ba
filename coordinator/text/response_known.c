// The formats of replies that can be told from a chat template.
#include <string.h>

#include "coordinator/text/parts.h"
#include "coordinator/text/response.h"

#define CALL_FROM_GROUP \
    "{'type': 'function', 'function': {'name': '{name}', 'arguments': '{content}'}}"

// JSON with single quotes. The first whose signs are all in the chat template applies.
static const struct known_format {
    const char *signs[2];
    const char *calls, *content;
} known_formats[] = {
    // Qwen3.5 and Qwen3-Coder
    {{"<tool_call>", "<function="},
     "{'open_pattern': '<tool_call>\\\\s*<function=(?P<name>[^>\\\\n]+)>',"
     " 'close_pattern': '</tool_call>\\\\s*', 'repeats': true, 'content': 'xml-inline',"
     " 'content_args': {'tag_pattern': '<parameter=(?P<key>[^>\\\\n]+)>(?P<value>.*?)</parameter>',"
     "                  'value_parser': {'name': 'text'}},"
     " 'transform': " CALL_FROM_GROUP "}",
     "{'close': '<|im_end|>'}"},
    // Qwen2.5, Qwen3, SmolLM3, and others that follow Hermes
    {{"<tool_call>", "arguments"},
     "{'open_pattern': '\\\\n?<tool_call>', 'close_pattern': '</tool_call>\\\\s*', 'repeats': true,"
     " 'content': 'json', 'transform': {'type': 'function', 'function': '{content}'}}",
     "{'close': '<|im_end|>', 'content_args': {'strip': false}}"},
    // Llama 3
    {{"<|start_header_id|>", "\"parameters\""},
     "{'open_pattern': '(?:<\\\\|python_tag\\\\|>)?\\\\{\\u0022name\\u0022:\\\\s*"
     "\\u0022(?P<name>[^\\u0022]+)\\u0022,\\\\s*\\u0022parameters\\u0022:',"
     " 'close': ['}<|eot_id|>', '}<|eom_id|>'], 'repeats': true, 'content': 'json',"
     " 'transform': " CALL_FROM_GROUP "}",
     "{'close': ['<|eot_id|>', '<|eom_id|>', '<|python_tag|>']}"},
    // Ministral 3, whose calls end only where the next one begins
    {{"[TOOL_CALLS]", "[ARGS]"},
     "{'open_pattern': '\\\\[TOOL_CALLS\\\\](?P<name>[^\\\\[]+)\\\\[ARGS\\\\]',"
     " 'close_pattern': '(?=\\\\[TOOL_CALLS\\\\])|</s>', 'repeats': true, 'content': 'json',"
     " 'transform': " CALL_FROM_GROUP "}",
     "{'close': '</s>', 'content_args': {'strip': false}}"},
    {{"", ""}, NULL, "{'content_args': {'strip': false}}"},
};

static const char reasoning_field[] = "{'open': '<think>', 'close_pattern': '</think>\\\\s*'}";
// Of the prompt, only a thought that it ends with belongs to the reply.
static const char anchor[] = "\\A.*?(?=(?:<think>\\s*(?:</think>\\s*)?)?\\Z)";

static json_t *read_field(const char *quoted) {
    char *text = text_copy(quoted);
    for (char *quote = text; (quote = strchr(quote, '\''));)
        *quote = '"';
    json_t *field = json_loads(text, 0, NULL);
    INVARIANT(field);
    free(text);
    return field;
}

static bool has_sign(const struct tokenizer *tokenizer, const char *sign) {
    for (size_t i = 0; i < tokenizer->files.templates.count; i++)
        if (strstr(tokenizer->files.templates.items[i].source, sign))
            return true;
    return !*sign;
}

json_t *response_template_of(const struct tokenizer *tokenizer) {
    json_t *own = json_object_get(tokenizer->files.settings, "response_template");
    if (json_is_object(own))
        return json_incref(own);
    const struct known_format *known = known_formats;
    while (!has_sign(tokenizer, known->signs[0]) || !has_sign(tokenizer, known->signs[1]))
        known++;
    json_t *fields = json_pack("{so}", "content", read_field(known->content));
    if (known->calls)
        json_object_set_new(fields, "tool_calls", read_field(known->calls));
    if (has_sign(tokenizer, THINK_OPEN) || has_sign(tokenizer, THINK_CLOSE))
        json_object_set_new(fields, "reasoning_content", read_field(reasoning_field));
    return json_pack("{ss so}", "start_anchor_pattern", anchor, "fields", fields);
}
