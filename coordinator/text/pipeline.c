// Reads the normalizer, pre-tokenizer, post-processor and decoder of tokenizer.json.
#include "coordinator/text/pipeline.h"

#include <string.h>

#include "common/base/number.h"
#include "coordinator/text/tokenizer.h"

static const char gpt2_pattern[] =
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";

static bool is_text(const json_t *object, const char *key, const char *text) {
    const char *value = json_string_value(json_object_get(object, key));
    return value && strcmp(value, text) == 0;
}

static bool get_text(const json_t *object, const char *key, const char **text,
                     struct error *error) {
    *text = json_string_value(json_object_get(object, key));
    if (*text && **text && strlen(*text) <= PIPELINE_MAX_TEXT_BYTES)
        return true;
    error_set(error, "\"%s\" must be a string of 1 to %d bytes", key, PIPELINE_MAX_TEXT_BYTES);
    return false;
}

static bool get_replacement(const json_t *part, const char **from, const char **to,
                            struct error *error) {
    const json_t *pattern = json_object_get(part, "pattern");
    if (json_object_get(pattern, "Regex"))
        return error_set(error, "a regular expression is not supported here");
    return get_text(pattern, "String", from, error) && get_text(part, "content", to, error);
}

static bool add_step(struct pipeline *pipeline, struct step step, struct error *error) {
    if (pipeline->byte_level)
        return error_set(error, "a step after ByteLevel is not supported");
    if (pipeline->steps.count == PIPELINE_MAX_STEPS)
        return error_set(error, "there are more than %d steps", PIPELINE_MAX_STEPS);
    if (step.kind == STEP_REPLACE)
        pipeline->growth *=
            divide_up((int64_t)strlen(step.replacement), (int64_t)strlen(step.text));
    if (pipeline->growth > PIPELINE_MAX_GROWTH)
        return error_set(error, "replacements may make a text at most %d times as long",
                         PIPELINE_MAX_GROWTH);
    if (step.kind == STEP_SPLIT &&
        !(step.pattern = pattern_compile(step.text, step.literal, error)))
        return false;
    ARRAY_PUSH(&pipeline->steps, step);
    return true;
}

static bool load_nfc(struct pipeline *pipeline, const json_t *part, struct error *error) {
    (void)part;
    return add_step(pipeline, (struct step){.kind = STEP_COMPOSE}, error);
}

static bool load_prepend(struct pipeline *pipeline, const json_t *part, struct error *error) {
    struct step step = {.kind = STEP_PREPEND};
    return get_text(part, "prepend", &step.text, error) && add_step(pipeline, step, error);
}

static bool load_replace(struct pipeline *pipeline, const json_t *part, struct error *error) {
    struct step step = {.kind = STEP_REPLACE};
    return get_replacement(part, &step.text, &step.replacement, error) &&
           add_step(pipeline, step, error);
}

static bool load_split(struct pipeline *pipeline, const json_t *part, struct error *error) {
    static const char *const rules[] = {
        [SPLIT_ISOLATE] = "Isolated",
        [SPLIT_REMOVE] = "Removed",
        [SPLIT_JOIN_PREVIOUS] = "MergedWithPrevious",
        [SPLIT_JOIN_NEXT] = "MergedWithNext",
        [SPLIT_RUNS] = "Contiguous",
    };
    const json_t *pattern = json_object_get(part, "pattern");
    struct step step = {.kind = STEP_SPLIT,
                        .literal = !json_object_get(pattern, "Regex"),
                        .invert = json_is_true(json_object_get(part, "invert"))};
    while (step.split < COUNT_OF(rules) && !is_text(part, "behavior", rules[step.split]))
        step.split++;
    if (step.split == COUNT_OF(rules))
        return error_set(error, "its \"behavior\" is not supported");
    return get_text(pattern, step.literal ? "String" : "Regex", &step.text, error) &&
           add_step(pipeline, step, error);
}

static bool load_digits(struct pipeline *pipeline, const json_t *part, struct error *error) {
    bool single = json_is_true(json_object_get(part, "individual_digits"));
    struct step step = {.kind = STEP_SPLIT, .text = single ? "\\p{N}" : "\\p{N}+"};
    return add_step(pipeline, step, error);
}

static bool load_byte_level(struct pipeline *pipeline, const json_t *part, struct error *error) {
    struct step prefix = {.kind = STEP_PREPEND, .text = " ", .prepend = PREPEND_IF_ABSENT};
    struct step split = {.kind = STEP_SPLIT, .text = gpt2_pattern};
    if (pipeline->byte_level)
        return error_set(error, "a second one is not supported");
    if (json_is_true(json_object_get(part, "add_prefix_space")) &&
        !add_step(pipeline, prefix, error))
        return false;
    if (!json_is_false(json_object_get(part, "use_regex")) && !add_step(pipeline, split, error))
        return false;
    pipeline->byte_level = true;
    return true;
}

static bool metaspace_prepends(const json_t *part) {
    return !is_text(part, "prepend_scheme", "never") &&
           !json_is_false(json_object_get(part, "add_prefix_space"));
}

static bool load_metaspace(struct pipeline *pipeline, const json_t *part, struct error *error) {
    const char *space;
    if (!get_text(part, "replacement", &space, error))
        return false;
    bool first = is_text(part, "prepend_scheme", "first");
    struct step replace = {.kind = STEP_REPLACE, .text = " ", .replacement = space};
    struct step prefix = {.kind = STEP_PREPEND,
                          .text = space,
                          .prepend = first ? PREPEND_IF_FIRST_AND_ABSENT : PREPEND_IF_ABSENT};
    struct step split = {
        .kind = STEP_SPLIT, .text = space, .literal = true, .split = SPLIT_JOIN_NEXT};
    return add_step(pipeline, replace, error) &&
           (!metaspace_prepends(part) || add_step(pipeline, prefix, error)) &&
           (json_is_false(json_object_get(part, "split")) || add_step(pipeline, split, error));
}

static bool load_template(struct pipeline *pipeline, const json_t *part, struct error *error) {
    if (pipeline->has_text)
        return error_set(error, "a second one is not supported");
    const json_t *items = json_object_get(part, "single");
    for (size_t index = 0; index < json_array_size(items); index++) {
        const json_t *item = json_array_get(items, index);
        if (json_object_get(item, "Sequence") && !pipeline->has_text) {
            pipeline->has_text = true;
            continue;
        }
        const char *name;
        if (!get_text(json_object_get(item, "SpecialToken"), "id", &name, error))
            return false;
        const json_t *ids =
            json_object_get(json_object_get(json_object_get(part, "special_tokens"), name), "ids");
        const json_t *id = json_array_get(ids, 0);
        if (json_array_size(ids) != 1 || !json_is_integer(id) ||
            (size_t)json_integer_value(id) >= TOKENIZER_MAX_TOKENS)
            return error_set(error, "\"%s\" must stand for one token id", name);
        if (pipeline->has_text)
            ARRAY_PUSH(&pipeline->after, (int32_t)json_integer_value(id));
        else
            ARRAY_PUSH(&pipeline->before, (int32_t)json_integer_value(id));
    }
    return pipeline->has_text || error_set(error, "\"single\" has no place for the text");
}

// The ByteLevel post-processor only trims offsets.
static bool load_nothing(struct pipeline *pipeline, const json_t *part, struct error *error) {
    (void)pipeline, (void)part, (void)error;
    return true;
}

static bool in_order(bool ordered, struct error *error) {
    return ordered || error_set(error, "it is not supported at this place in a sequence");
}

static bool takes_names(const struct decoder *decoder) {
    return !decoder->byte_level && !decoder->byte_fallback && !decoder->fused;
}

static bool decode_byte_level(struct pipeline *pipeline, const json_t *part, struct error *error) {
    (void)part;
    struct decoder *decoder = &pipeline->decoder;
    bool ordered = takes_names(decoder);
    decoder->byte_level = decoder->fused = true;
    return in_order(ordered, error);
}

static bool decode_byte_fallback(struct pipeline *pipeline, const json_t *part,
                                 struct error *error) {
    (void)part;
    bool ordered = takes_names(&pipeline->decoder);
    pipeline->decoder.byte_fallback = true;
    return in_order(ordered, error);
}

static bool decode_fuse(struct pipeline *pipeline, const json_t *part, struct error *error) {
    (void)part, (void)error;
    pipeline->decoder.fused = true;
    return true;
}

static bool decode_replace(struct pipeline *pipeline, const json_t *part, struct error *error) {
    struct decoder *decoder = &pipeline->decoder;
    return in_order(takes_names(decoder) && !decoder->from, error) &&
           get_replacement(part, &decoder->from, &decoder->to, error);
}

static bool decode_metaspace(struct pipeline *pipeline, const json_t *part, struct error *error) {
    struct decoder *decoder = &pipeline->decoder;
    decoder->to = " ";
    decoder->drop_in_first = metaspace_prepends(part);
    return in_order(takes_names(decoder) && !decoder->from, error) &&
           get_text(part, "replacement", &decoder->from, error);
}

static bool decode_strip(struct pipeline *pipeline, const json_t *part, struct error *error) {
    struct decoder *decoder = &pipeline->decoder;
    if (json_integer_value(json_object_get(part, "stop")) != 0)
        return error_set(error, "\"stop\" is not supported");
    decoder->strip_count = json_integer_value(json_object_get(part, "start"));
    return in_order(decoder->fused && !decoder->strip, error) &&
           get_text(part, "content", &decoder->strip, error);
}

static const struct {
    const char *section, *type;
    bool (*load)(struct pipeline *pipeline, const json_t *part, struct error *error);
} parts[] = {
    {"normalizer", "NFC", load_nfc},
    {"normalizer", "Prepend", load_prepend},
    {"normalizer", "Replace", load_replace},
    {"pre_tokenizer", "Split", load_split},
    {"pre_tokenizer", "Digits", load_digits},
    {"pre_tokenizer", "ByteLevel", load_byte_level},
    {"pre_tokenizer", "Metaspace", load_metaspace},
    {"post_processor", "TemplateProcessing", load_template},
    {"post_processor", "ByteLevel", load_nothing},
    {"decoder", "ByteLevel", decode_byte_level},
    {"decoder", "ByteFallback", decode_byte_fallback},
    {"decoder", "Fuse", decode_fuse},
    {"decoder", "Replace", decode_replace},
    {"decoder", "Metaspace", decode_metaspace},
    {"decoder", "Strip", decode_strip},
};

// A part of type Sequence lists its members under `list_key`.
static bool load_part(struct pipeline *pipeline, const json_t *part, const char *section,
                      const char *list_key, struct error *error) {
    if (!part || json_is_null(part))
        return true;
    const char *type;
    if (!get_text(part, "type", &type, error))
        return error_context(error, "%s", section);
    if (strcmp(type, "Sequence") == 0) {
        const json_t *members = json_object_get(part, list_key);
        for (size_t index = 0; index < json_array_size(members); index++)
            if (!load_part(pipeline, json_array_get(members, index), section, list_key, error))
                return false;
        return true;
    }
    for (size_t index = 0; index < COUNT_OF(parts); index++)
        if (strcmp(parts[index].section, section) == 0 && strcmp(parts[index].type, type) == 0)
            return parts[index].load(pipeline, part, error) ||
                   error_context(error, "%s %s", section, type);
    return error_set(error, "the %s %s is not supported", section, type);
}

static bool load_section(struct pipeline *pipeline, const json_t *description, const char *section,
                         const char *list_key, struct error *error) {
    return load_part(pipeline, json_object_get(description, section), section, list_key, error);
}

bool pipeline_load(struct pipeline *pipeline, const json_t *description, struct error *error) {
    pipeline->growth = 1;
    if (!load_section(pipeline, description, "normalizer", "normalizers", error))
        return false;
    pipeline->normalizer_steps = pipeline->steps.count;
    if (!json_is_object(json_object_get(description, "decoder")))
        pipeline->decoder.separator = " ";
    return load_section(pipeline, description, "pre_tokenizer", "pretokenizers", error) &&
           load_section(pipeline, description, "post_processor", "processors", error) &&
           load_section(pipeline, description, "decoder", "decoders", error);
}

void pipeline_free(struct pipeline *pipeline) {
    for (size_t index = 0; index < pipeline->steps.count; index++)
        pcre2_code_free(pipeline->steps.items[index].pattern);
    ARRAY_FREE(&pipeline->steps);
    ARRAY_FREE(&pipeline->before);
    ARRAY_FREE(&pipeline->after);
}

struct piece step_rewrite(const struct step *step, struct piece piece, struct rewrite *rewrite) {
    if (step->kind == STEP_COMPOSE)
        return piece_compose(piece, rewrite);
    if (step->kind == STEP_REPLACE)
        return piece_replace(piece, step->text, step->replacement, rewrite);
    size_t bytes = strlen(step->text);
    bool absent = piece.bytes < bytes || memcmp(piece.text, step->text, bytes) != 0;
    bool wanted = step->prepend == PREPEND_ALWAYS ||
                  (absent && (piece.first || step->prepend == PREPEND_IF_ABSENT));
    return wanted ? piece_prepend(piece, step->text, rewrite) : piece;
}
