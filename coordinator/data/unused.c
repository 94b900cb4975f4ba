// Looks through a row for the columns and members that other trainers act on.
#include "coordinator/data/unused.h"

#include <fnmatch.h>
#include <string.h>

#include "coordinator/data/columns.h"
#include "coordinator/data/notices.h"
#include "coordinator/text/message.h"

enum test {
    IS_SET,
    IS_FALSE,
    IS_MEDIA,
    IS_AGENT,  // a loop of verl's, other than that of one turn
    IS_UNSAID, // a text that is not part of the row's own
};

struct rule {
    const char *path;
    enum test test;
    unsigned uses;
    const char *consequence;
    bool fatal;
};

enum {
    ANY_USE = ~0U >> 1,
    TRAINED = USED_BY(USE_SFT) | PAIR_USES,
    GIVEN = TRAINED | USED_BY(USE_SCORE),
};

#define MEDIA(path) \
    { path, IS_MEDIA, ANY_USE, "Baton takes no images, audio or video", true }
#define NO_TOOLS "the job runs no tools, so each sample is one turn"
#define NOT_IN_PROMPT "it is not part of the prompt"
#define NOT_IN_ANSWER "only a message's own reasoning is trained, not a column's"
#define NOT_IN_RAW "it does not reach the model: the prompt is raw text, or has a system message"
#define WHOLE_TURNS "a turn is trained whole or not at all"

static const struct rule column_rules[] = {
    MEDIA("image"),
    MEDIA("images"),
    MEDIA("video"),
    MEDIA("videos"),
    MEDIA("audio"),
    MEDIA("audios"),
    {"system", IS_UNSAID, ANY_USE, NOT_IN_RAW, false},
    {"system_prompt", IS_UNSAID, ANY_USE, NOT_IN_RAW, false},
    {"instruction", IS_UNSAID, GIVEN, NOT_IN_PROMPT, false},
    {"input", IS_UNSAID, GIVEN, NOT_IN_PROMPT, false},
    {"context", IS_UNSAID, GIVEN, NOT_IN_PROMPT, false},
    {"reasoning", IS_UNSAID, TRAINED, NOT_IN_ANSWER, false},
    {"reasoning_content", IS_UNSAID, TRAINED, NOT_IN_ANSWER, false},
    {"thinking", IS_UNSAID, TRAINED, NOT_IN_ANSWER, false},
    {"label", IS_FALSE, USED_BY(USE_SFT), "the row is trained on like any other", false},
    {"kto_tag", IS_FALSE, USED_BY(USE_SFT), "the row is trained on like any other", false},
    {"margin", IS_SET, USED_BY(USE_REWARD), "the loss has no margin", false},
    {"input_ids", IS_SET, TRAINED, "the row's text is tokenized anew", false},
    {"completion_mask", IS_SET, TRAINED, "the row's text decides what is trained", false},
    {"assistant_masks", IS_SET, TRAINED, "the row's text decides what is trained", false},
    {"parallel_tool_calls", IS_FALSE, ANY_USE, "a chat template has no such setting", false},
    {"tool_choice", IS_SET, ANY_USE, "a chat template has no such setting", false},
    {"extra_info.interaction_kwargs", IS_SET, USED_BY(USE_PROMPT),
     "an environment, not verl's interaction, answers the model", false},
};

// For a job with no tools.
static const struct rule tool_rules[] = {
    {"tools_kwargs", IS_SET, USED_BY(USE_PROMPT), NO_TOOLS, false},
    {"extra_info.tools_kwargs", IS_SET, USED_BY(USE_PROMPT), NO_TOOLS, false},
    {"agent_name", IS_AGENT, USED_BY(USE_PROMPT), NO_TOOLS, false},
};

static const struct rule member_rules[] = {
    MEDIA("images"),
    MEDIA("audio"),
    {"train_detail", IS_SET, TRAINED, WHOLE_TURNS, true},
    {"training_detail", IS_SET, TRAINED, WHOLE_TURNS, true},
    {"reasoning_training_detail", IS_SET, TRAINED, WHOLE_TURNS, true},
    {"tool_responses", IS_SET, GIVEN, "a tool's result must be a message of its own", true},
};

struct checker {
    const struct row_rules *rules;
    struct row *row;
    struct error *error;
};

// A string may well be something else, such as the name of a container's image.
static bool is_media(const json_t *value) {
    static const char files[] = "@(data:*|*.@(png|jp?(e)g|gif|webp|bmp|wav|mp3|flac|ogg|mp4|avi))";
    if (json_is_string(value))
        return fnmatch(files, json_string_value(value), FNM_EXTMATCH | FNM_CASEFOLD) == 0;
    return json_array_size(value) + json_object_size(value) > 0;
}

static bool says(const json_t *text, const json_t *part) {
    json_t *plain = row_plain_text(text), *words = row_trimmed(part);
    bool found = memmem(json_string_value(plain), json_string_length(plain),
                        json_string_value(words), json_string_length(words));
    json_decref(words);
    json_decref(plain);
    return found;
}

static bool applies(const struct rule *rule, const json_t *value, const struct row *row) {
    switch (rule->test) {
    case IS_SET:
        return columns_has_value(value);
    case IS_FALSE:
        return json_is_false(value);
    case IS_AGENT:
        return json_string_length(value) &&
               strcmp(json_string_value(value), "single_turn_agent") != 0;
    case IS_MEDIA:
        return is_media(value);
    default:
        return json_is_string(value) && !row->prompt_ids && !says(row->prompt, value) &&
               !says(row->completions[0], value);
    }
}

static bool check_rules(const struct checker *checker, const json_t *object, const char *owner,
                        const struct rule *rules, size_t count) {
    struct row *row = checker->row;
    // The other columns of a corpus only describe its texts.
    bool plain_text = json_is_string(row->prompt) && !json_string_length(row->prompt) &&
                      row->completion_count == 1;
    for (const struct rule *rule = rules; rule < rules + count; rule++) {
        if (!(rule->uses & USED_BY(checker->rules->use)) ||
            !applies(rule, columns_find(object, rule->path), row))
            continue;
        if (plain_text && rule->test == IS_UNSAID)
            continue;
        const char *state = rule->test == IS_FALSE ? "is false" : "is set";
        if (!rule->fatal || plain_text || checker->rules->lenient) {
            notices_add(&row->notices, "%s\"%s\" %s, but %s", owner, rule->path, state,
                        rule->consequence);
            continue;
        }
        error_set(checker->error, "%s\"%s\" %s, but %s", owner, rule->path, state,
                  rule->consequence);
        return error_hint(checker->error, "remove it from the file, or leave out such rows");
    }
    return true;
}

static bool check_messages(const struct checker *checker, const json_t *messages) {
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const json_t *message = json_array_get(messages, i);
        if (!check_rules(checker, message, "a message's ", member_rules, COUNT_OF(member_rules)))
            return false;
        double weight = json_number_value(json_object_get(message, "weight"));
        if (weight == 0 || !(USED_BY(checker->rules->use) & TRAINED))
            continue;
        if (!message_has_role(message, "assistant"))
            notices_add(&checker->row->notices,
                        "a message asks to be trained, but only the assistant's are");
        else if (weight != 1)
            notices_add(&checker->row->notices,
                        "a message's \"weight\" is neither 0 nor 1, and counts as 1");
    }
    return true;
}

bool unused_check(const json_t *columns, const struct row_rules *rules, struct row *row,
                  struct error *error) {
    struct checker checker = {rules, row, error};
    return check_rules(&checker, columns, "", column_rules, COUNT_OF(column_rules)) &&
           (rules->has_episodes ||
            check_rules(&checker, columns, "", tool_rules, COUNT_OF(tool_rules))) &&
           check_messages(&checker, row->prompt) && check_messages(&checker, row->completions[0]) &&
           check_messages(&checker, row->completions[1]);
}
