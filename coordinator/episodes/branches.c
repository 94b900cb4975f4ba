// Lays an episode's trees of turns out as samples, in which each sampled token is trained once.
#include "coordinator/episodes/state.h"

typedef ARRAY(const struct record *) record_list;

static bool includes(const record_list *list, const struct record *record) {
    for (size_t i = 0; i < list->count; i++)
        if (list->items[i] == record)
            return true;
    return false;
}

static int most_turns_first(const void *a, const void *b) {
    const struct record *left = *(const struct record *const *)a;
    const struct record *right = *(const struct record *const *)b;
    if (left->turns != right->turns)
        return right->turns - left->turns;
    return (left->key > right->key) - (left->key < right->key);
}

// Runs of tokens that are alike make one span.
static void append_token(struct sample *sample, int32_t token, bool trained, int64_t version) {
    struct span *last = sample->spans.count ? &sample->spans.items[sample->spans.count - 1] : NULL;
    if (last && last->trained == trained && last->version == version) {
        ARRAY_PUSH(&sample->tokens, token);
        last->end++;
    } else {
        sample_append(sample, &token, 1, trained, version);
    }
}

static void append_path(struct branch *branch, const struct record *record, record_list *trained) {
    if (record->parent)
        append_path(branch, record->parent, trained);
    for (size_t i = 0; i < record->context.count; i++)
        append_token(&branch->sample, record->context.items[i], false, VERSION_NONE);
    bool trains = !includes(trained, record);
    for (size_t i = 0; i < record->tokens.count; i++) {
        const struct position_score *token = &record->tokens.items[i];
        append_token(&branch->sample, token->actual.token, trains,
                     trains ? token->version : VERSION_NONE);
        if (trains)
            ARRAY_PUSH(&branch->logprobs, token->actual.logprob);
    }
    if (trains)
        ARRAY_PUSH(trained, record);
}

struct branches episode_branches(const struct episode *episode) {
    struct branches branches = {0};
    size_t count = episode->records.count;
    if (!count)
        return branches;
    record_list ordered = {0}, trained = {0};
    for (size_t i = 0; i < count; i++)
        ARRAY_PUSH(&ordered, episode->records.items[i]);
    qsort(ordered.items, count, sizeof(const struct record *), most_turns_first);
    // A turn comes after all that extend it, so those that are not yet trained are the leaves.
    for (size_t i = 0; i < count; i++) {
        const struct record *leaf = ordered.items[i];
        if (includes(&trained, leaf))
            continue;
        struct branch branch = {.prompt_tokens = leaf->prompt_tokens,
                                .finish = leaf->finish,
                                .worker = leaf->worker,
                                .latest = leaf == episode->records.items[count - 1],
                                .messages = json_deep_copy(leaf->messages),
                                .prompt_messages = leaf->prompt_messages};
        append_path(&branch, leaf, &trained);
        ARRAY_PUSH(&branches, branch);
    }
    ARRAY_FREE(&ordered);
    ARRAY_FREE(&trained);
    return branches;
}

void branches_free(struct branches *branches) {
    for (size_t i = 0; i < branches->count; i++) {
        sample_free(&branches->items[i].sample);
        ARRAY_FREE(&branches->items[i].logprobs);
        json_decref(branches->items[i].messages);
    }
    ARRAY_FREE(branches);
}
