// Finds added tokens.
#include "coordinator/text/added.h"

#include "coordinator/text/utf8.h"

// `parent` is 0 for the root.
static int32_t find_child(const struct added_set *set, int32_t parent, uint8_t byte) {
    int32_t node = parent ? set->nodes.items[parent].child : set->roots[byte];
    while (node && set->nodes.items[node].byte != byte)
        node = set->nodes.items[node].sibling;
    return node;
}

void added_insert(struct added_set *set, const char *text, size_t bytes, struct added_token token) {
    if (set->nodes.count == 0)
        ARRAY_PUSH(&set->nodes, (struct added_node){0});
    int32_t node = 0;
    for (size_t at = 0; at < bytes; at++) {
        uint8_t byte = text[at];
        int32_t child = find_child(set, node, byte);
        if (!child) {
            child = (int32_t)set->nodes.count;
            ARRAY_PUSH(&set->nodes, (struct added_node){.byte = byte});
            int32_t *first = node ? &set->nodes.items[node].child : &set->roots[byte];
            set->nodes.items[child].sibling = *first;
            *first = child;
        }
        node = child;
    }
    set->nodes.items[node].is_token = true;
    set->nodes.items[node].token = token;
}

bool added_find(const struct added_set *set, struct piece piece, size_t from,
                struct added_match *match) {
    for (size_t start = from; start < piece.bytes; start++) {
        const struct added_token *token = NULL;
        size_t end = start;
        int32_t node = 0;
        for (size_t at = start; at < piece.bytes && (node = find_child(set, node, piece.text[at]));
             at++) {
            if (set->nodes.items[node].is_token) {
                token = &set->nodes.items[node].token;
                end = at + 1;
            }
        }
        if (!token)
            continue;
        match->id = token->id;
        match->start = token->strip_left ? utf8_trim_space(piece.text, from, start) : start;
        match->end = token->strip_right ? utf8_skip_space(piece.text, end, piece.bytes) : end;
        return true;
    }
    return false;
}
