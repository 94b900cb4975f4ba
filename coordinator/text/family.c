// The defaults of transformers' tokenizer classes, and what vocab.json and merges.txt stand for.
#include "coordinator/text/family.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/base/text.h"

#define END_OF_TEXT "<|endoftext|>"
#define LLAMA_DEFAULTS \
    .bos_token = "<s>", .eos_token = "</s>", .unk_token = "<unk>", .pads_left = true

static const struct family_token infilling_tokens[] = {
    {"prefix_token", "▁<PRE>"}, {"middle_token", "▁<MID>"},  {"suffix_token", "▁<SUF>"},
    {"eot_token", "▁<EOT>"},    {"fill_token", "<FILL_ME>"}, {0}};

static const struct family families[] = {
    {.class_name = "GPT2Tokenizer",
     .model_types = {"opt"},
     .marker = "</s>",
     .bos_token = "</s>",
     .eos_token = "</s>",
     .unk_token = "</s>",
     .pad_token = "<pad>",
     .has_merges_form = true,
     .adds_bos = true},
    {.class_name = "GPT2Tokenizer",
     .model_types = {"gpt2"},
     .marker = END_OF_TEXT,
     .bos_token = END_OF_TEXT,
     .eos_token = END_OF_TEXT,
     .unk_token = END_OF_TEXT,
     .has_merges_form = true},
    {.class_name = "Qwen2Tokenizer",
     .model_types = {"qwen2", "qwen3", "qwen3_moe"},
     .eos_token = END_OF_TEXT,
     .unk_token = END_OF_TEXT,
     .pad_token = END_OF_TEXT,
     .has_merges_form = true,
     .composes = true,
     .pattern = "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}|"
                " ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"},
    {.class_name = "Qwen3_5Tokenizer",
     .model_types = {"qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"},
     .eos_token = END_OF_TEXT,
     .unk_token = END_OF_TEXT,
     .pad_token = END_OF_TEXT},
    {.class_name = "GemmaTokenizer",
     .model_types = {"gemma3", "gemma3_text"},
     .bos_token = "<bos>",
     .eos_token = "<eos>",
     .unk_token = "<unk>",
     .pad_token = "<pad>",
     .mask_token = "<mask>",
     .pads_left = true},
    {.class_name = "GPTNeoXTokenizer",
     .bos_token = END_OF_TEXT,
     .eos_token = END_OF_TEXT,
     .unk_token = END_OF_TEXT,
     .pad_token = "<|padding|>"},
    {.class_name = "LlamaTokenizer", LLAMA_DEFAULTS},
    {.class_name = "CodeLlamaTokenizer", LLAMA_DEFAULTS, .own_tokens = infilling_tokens},
};

// AutoTokenizer does not heed the class that the folders of these name.
static const char *const unheeded_types[] = {
    "granite", "ministral3", "mistral", "mistral3",    "olmo2",           "olmo3",
    "phi3",    "qwen2",      "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"};

static bool serves(const struct family *family, const char *model_type) {
    for (size_t index = 0; model_type && index < COUNT_OF(family->model_types); index++)
        if (family->model_types[index] && strcmp(family->model_types[index], model_type) == 0)
            return true;
    return false;
}

static const struct family *find(const char *class_name, const char *model_type,
                                 const json_t *vocabulary) {
    const struct family *by_class = NULL, *by_marker = NULL;
    for (const struct family *family = families; family < families + COUNT_OF(families); family++) {
        // A class may have the suffix Fast.
        if (class_name && !text_starts_with(class_name, family->class_name))
            continue;
        if (serves(family, model_type))
            return family;
        by_class = family; // the last row of a class is its own
        if (!by_marker && family->marker && json_object_get(vocabulary, family->marker))
            by_marker = family;
    }
    return class_name ? by_class : by_marker;
}

const struct family *family_of_class(const char *class_name, const char *model_type,
                                     bool byte_level) {
    for (size_t index = 0; model_type && index < COUNT_OF(unheeded_types); index++)
        if (strcmp(unheeded_types[index], model_type) == 0)
            class_name = NULL;
    if (byte_level && class_name && text_starts_with(class_name, "LlamaTokenizer"))
        return NULL;
    return find(class_name, model_type, NULL);
}

const struct family *family_find(const char *class_name, const char *model_type,
                                 const json_t *vocabulary) {
    const struct family *family = find(class_name, model_type, vocabulary);
    return family && family->has_merges_form ? family : NULL;
}

static json_t *describe_byte_level(bool prefix_space, bool splits) {
    return json_pack("{ss sb sb sb}", "type", "ByteLevel", "add_prefix_space", prefix_space,
                     "trim_offsets", true, "use_regex", splits);
}

json_t *family_describe(const struct family *family, json_t *vocabulary, json_t *merges,
                        bool prefix_space) {
    json_t *pre_tokenizer = describe_byte_level(prefix_space, !family->pattern);
    if (family->pattern)
        pre_tokenizer = json_pack("{ss s[{ss s{ss} ss sb} o]}", "type", "Sequence", "pretokenizers",
                                  "type", "Split", "pattern", "Regex", family->pattern, "behavior",
                                  "Isolated", "invert", false, pre_tokenizer);
    json_t *normalizer = family->composes ? json_pack("{ss}", "type", "NFC") : json_null();
    return json_pack("{ss so so so s{ss sO sO}}", "version", "1.0", "normalizer", normalizer,
                     "pre_tokenizer", pre_tokenizer, "decoder", describe_byte_level(true, true),
                     "model", "type", "BPE", "vocab", vocabulary, "merges", merges);
}

static void describe_end(const json_t *token, json_t *items, json_t *tokens) {
    json_t *name = json_object_get(token, "content");
    if (!name)
        return;
    json_array_append_new(items, json_pack("{s{sO si}}", "SpecialToken", "id", name, "type_id", 0));
    json_object_set_new(tokens, json_string_value(name),
                        json_pack("{sO s[O] s[O]}", "id", name, "ids", json_object_get(token, "id"),
                                  "tokens", name));
}

json_t *family_describe_ends(const json_t *before, const json_t *after) {
    json_t *pair = json_array(), *single = NULL, *tokens = json_object();
    for (int second = 0; second < 2; second++) {
        describe_end(before, pair, tokens);
        json_array_append_new(
            pair, json_pack("{s{ss si}}", "Sequence", "id", second ? "B" : "A", "type_id", 0));
        describe_end(after, pair, tokens);
        if (!second)
            single = json_copy(pair);
    }
    return json_pack("{ss so so so}", "type", "TemplateProcessing", "single", single, "pair", pair,
                     "special_tokens", tokens);
}
