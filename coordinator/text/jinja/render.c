// Walks a template's tree: evaluates its expressions and runs its statements.
#include <string.h>

#include "coordinator/text/jinja/builtins.h"
#include "coordinator/text/jinja/format.h"

struct binding {
    const char *name;
    json_t *value;
    const struct node *macro; // when the name is a macro's
};

// The template, each round of a loop, each macro call and each captured block have their own.
struct scope {
    struct scope *outer;
    ARRAY(struct binding) bindings;
};

struct walker {
    struct rendering *rendering;
    json_t *variables;
    struct jinja_output *output;
    struct buffer *text; // the output's, or that of the innermost capture
    int depth;
    bool strict;
};

enum flow { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE };

static json_t *evaluate(struct walker *walker, struct scope *scope, const struct node *node);
static enum flow execute(struct walker *walker, struct scope *scope, const struct node *node);

static const struct node *child(const struct node *node, size_t index) {
    return node->children.items[index];
}

static bool tolerates_undefined(const struct node *node) {
    if (node->kind == NODE_FILTER)
        return strcmp(node->name, "default") == 0 || strcmp(node->name, "d") == 0;
    return node->kind == NODE_TEST || node->kind == NODE_IF || node->kind == NODE_CONDITIONAL ||
           node->kind == NODE_NOT || node->kind == NODE_AND || node->kind == NODE_OR;
}

static void check_strictly(struct rendering *rendering, const struct node *node,
                           const json_t *value) {
    if (value == rendering->undefined && !tolerates_undefined(node))
        rendering_fail(rendering, "%s is undefined",
                       rendering->missing ? rendering->missing : "a value");
    else if (json_is_null(value) && node->kind == NODE_PRINT)
        rendering_fail(rendering, "the value to print is null");
}

static json_t *evaluate_child(struct walker *walker, struct scope *scope, const struct node *node,
                              size_t index) {
    json_t *value = evaluate(walker, scope, child(node, index));
    walker->rendering->line = node->line;
    if (walker->strict)
        check_strictly(walker->rendering, node, value);
    return value;
}

static struct binding *find_here(struct walker *walker, const struct scope *scope,
                                 const char *name) {
    rendering_spend(walker->rendering, scope->bindings.count);
    for (size_t index = 0; index < scope->bindings.count; index++)
        if (strcmp(scope->bindings.items[index].name, name) == 0)
            return &scope->bindings.items[index];
    return NULL;
}

// Moves `*scope` out to the one that has the name.
static struct binding *find_binding(struct walker *walker, struct scope **scope, const char *name) {
    struct binding *binding = NULL;
    while (*scope && !(binding = find_here(walker, *scope, name)))
        *scope = (*scope)->outer;
    return binding;
}

static void bind(struct walker *walker, struct scope *scope, struct binding binding) {
    struct binding *existing = find_here(walker, scope, binding.name);
    if (existing)
        *existing = binding;
    else
        ARRAY_PUSH(&scope->bindings, binding);
}

static json_t *look_up(struct walker *walker, struct scope *scope, const char *name) {
    const struct binding *binding = find_binding(walker, &scope, name);
    json_t *value = binding ? binding->value : json_object_get(walker->variables, name);
    if (value)
        return value;
    if (builtin_find(USE_FUNCTION, name))
        return value_new_object(walker->rendering, KIND_CALLABLE);
    walker->rendering->missing = name;
    return walker->rendering->undefined;
}

// Runs a body in `scope`, which it frees, and returns what the body wrote.
static json_t *capture(struct walker *walker, struct scope *scope, const struct node *body) {
    struct buffer text = {0}, *outer = walker->text;
    walker->text = &text;
    execute(walker, scope, body);
    walker->text = outer;
    ARRAY_FREE(&scope->bindings);
    return value_from_buffer(walker->rendering, &text);
}

static json_t *call_macro(struct walker *walker, struct scope *home, const struct node *macro,
                          struct call *call) {
    const char *parameters[JINJA_MAX_ARGUMENTS];
    size_t count = macro->children.count - 1;
    for (size_t index = 0; index < count; index++)
        parameters[index] = child(macro, index + 1)->name;
    call_bind(walker->rendering, call, macro->name, parameters, count);
    struct scope scope = {.outer = home};
    for (size_t index = 0; index < count; index++) {
        const struct node *parameter = child(macro, index + 1);
        json_t *value = call->arguments[index];
        if (!value)
            value = parameter->kind == NODE_KEYWORD ? evaluate(walker, &scope, parameter)
                                                    : walker->rendering->undefined;
        bind(walker, &scope, (struct binding){.name = parameter->name, .value = value});
    }
    return capture(walker, &scope, child(macro, 0));
}

static void add_argument(struct rendering *rendering, struct call *call, const char *name,
                         json_t *value) {
    if (call->count == JINJA_MAX_ARGUMENTS) {
        rendering_fail(rendering, "a call has more than %d arguments", JINJA_MAX_ARGUMENTS);
        return;
    }
    call->names[call->count] = name;
    call->arguments[call->count++] = value;
}

// Not inlined, so that only calls pay for the arguments' room on the stack.
__attribute__((noinline)) static json_t *evaluate_call(struct walker *walker, struct scope *scope,
                                                       const struct node *node) {
    struct rendering *rendering = walker->rendering;
    struct call call = {.subject = child(node, 0) ? evaluate_child(walker, scope, node, 0) : NULL};
    for (size_t index = 1; index < node->children.count; index++) {
        const struct node *argument = child(node, index);
        const char *name = argument->kind == NODE_KEYWORD ? argument->name : NULL;
        json_t *value = evaluate_child(walker, scope, node, index), *entry;
        if (argument->kind != NODE_KEYWORDS)
            add_argument(rendering, &call, name, value);
        else if (value_kind(value) != KIND_MAPPING)
            value_refuse(rendering, "take arguments from", value);
        else
            json_object_foreach(value, name, entry) add_argument(rendering, &call, name, entry);
    }
    if (!call.subject) {
        const struct binding *binding = find_binding(walker, &scope, node->name);
        if (binding && binding->macro)
            return call_macro(walker, scope, binding->macro, &call);
        if (binding)
            return rendering_fail(rendering, "calling the variable \"%s\" is not supported",
                                  node->name);
        return builtin_call(rendering, USE_FUNCTION, node->name, &call);
    }
    if (node->kind != NODE_METHOD)
        return builtin_call(rendering, node->kind == NODE_TEST ? USE_TEST : USE_FILTER, node->name,
                            &call);
    enum kind kind = value_kind(call.subject);
    if (kind & (KIND_STRING | KIND_MAPPING))
        return builtin_call(rendering, kind == KIND_STRING ? USE_STRING_METHOD : USE_MAPPING_METHOD,
                            node->name, &call);
    char *action = text_format("call the method \"%s\" of", node->name);
    value_refuse(rendering, action, call.subject);
    free(action);
    return rendering->undefined;
}

static json_t *evaluate_list(struct walker *walker, struct scope *scope, const struct node *node) {
    json_t *list = value_new_list(walker->rendering);
    for (size_t index = 0; index < node->children.count; index++)
        value_append(walker->rendering, list, evaluate_child(walker, scope, node, index));
    return list;
}

static json_t *evaluate_mapping(struct walker *walker, struct scope *scope,
                                const struct node *node) {
    json_t *mapping = value_new_object(walker->rendering, KIND_MAPPING);
    for (size_t index = 0; index < node->children.count; index += 2) {
        json_t *key = evaluate_child(walker, scope, node, index);
        if (!json_is_string(key))
            return value_refuse(walker->rendering, "make a mapping's key from", key);
        value_put(walker->rendering, mapping, json_string_value(key),
                  evaluate_child(walker, scope, node, index + 1));
    }
    return mapping;
}

// The kinds of node whose first child is always evaluated first.
static json_t *evaluate_rest(struct walker *walker, struct scope *scope, const struct node *node,
                             json_t *first) {
    struct rendering *rendering = walker->rendering;
    switch (node->kind) {
    case NODE_ATTRIBUTE:
        return value_attribute(rendering, first, node->name);
    case NODE_ITEM:
        return value_item(rendering, first, evaluate_child(walker, scope, node, 1));
    case NODE_SLICE: {
        json_t *bounds[3];
        for (size_t index = 0; index < 3; index++)
            bounds[index] = child(node, index + 1) ? evaluate_child(walker, scope, node, index + 1)
                                                   : json_null();
        return value_slice(rendering, first, bounds);
    }
    case NODE_NOT:
        return json_boolean(!value_is_true(first));
    case NODE_AND:
    case NODE_OR:
        return value_is_true(first) == (node->kind == NODE_OR)
                   ? first
                   : evaluate_child(walker, scope, node, 1);
    case NODE_OPERATOR:
        return value_operate(rendering, node->operation, first,
                             evaluate_child(walker, scope, node, 1));
    case NODE_CONDITIONAL: {
        const struct node *chosen = child(node, value_is_true(first) ? 1 : 2);
        if (!chosen && walker->strict) // `a if b` leaves nothing out by mistake
            return value_from_text(rendering, (struct text){0});
        return chosen ? evaluate(walker, scope, chosen) : rendering->undefined;
    }
    default:
        INVARIANT(node->kind == NODE_KEYWORD || node->kind == NODE_KEYWORDS);
        return first;
    }
}

static json_t *evaluate_kind(struct walker *walker, struct scope *scope, const struct node *node) {
    switch (node->kind) {
    case NODE_CONSTANT:
        return node->constant;
    case NODE_NAME:
        return look_up(walker, scope, node->name);
    case NODE_LIST:
        return evaluate_list(walker, scope, node);
    case NODE_MAPPING:
        return evaluate_mapping(walker, scope, node);
    case NODE_CALL:
    case NODE_METHOD:
    case NODE_FILTER:
    case NODE_TEST:
        return evaluate_call(walker, scope, node);
    case NODE_CAPTURE:
        return capture(walker, &(struct scope){.outer = scope}, child(node, 0));
    default:
        return evaluate_rest(walker, scope, node, evaluate_child(walker, scope, node, 0));
    }
}

// Counts a step and a level of depth, which the caller gives back.
static bool enter(struct walker *walker, const struct node *node) {
    walker->rendering->line = node->line;
    if (++walker->depth > JINJA_MAX_DEPTH)
        rendering_fail(walker->rendering, "the template goes more than %d levels deep",
                       JINJA_MAX_DEPTH);
    return rendering_spend(walker->rendering, 0);
}

static json_t *evaluate(struct walker *walker, struct scope *scope, const struct node *node) {
    json_t *value =
        enter(walker, node) ? evaluate_kind(walker, scope, node) : walker->rendering->undefined;
    walker->depth--;
    return value;
}

static void assign(struct walker *walker, struct scope *scope, const struct node *target,
                   json_t *value) {
    struct rendering *rendering = walker->rendering;
    if (target->kind == NODE_NAME) {
        bind(walker, scope, (struct binding){.name = target->name, .value = value});
    } else if (target->kind == NODE_ATTRIBUTE) {
        json_t *owner = evaluate_child(walker, scope, target, 0);
        if (value_kind(owner) == KIND_NAMESPACE)
            value_put(rendering, owner, target->name, value);
        else
            value_refuse(rendering, "set an attribute of", owner);
    } else {
        json_t *items = value_items(rendering, value);
        if (json_array_size(items) != target->children.count)
            rendering_fail(rendering, "cannot unpack %zu values into %zu names",
                           json_array_size(items), target->children.count);
        for (size_t index = 0; index < target->children.count && !rendering->failed; index++)
            assign(walker, scope, child(target, index), json_array_get(items, index));
    }
}

// The items of a loop that meet its condition.
static json_t *loop_items(struct walker *walker, struct scope *round, const struct node *node) {
    json_t *items = value_items(walker->rendering, evaluate_child(walker, round->outer, node, 1));
    if (!child(node, 2))
        return items;
    json_t *kept = value_new_list(walker->rendering);
    for (size_t index = 0; index < json_array_size(items) && !walker->rendering->failed; index++) {
        assign(walker, round, child(node, 0), json_array_get(items, index));
        if (value_is_true(evaluate_child(walker, round, node, 2)))
            value_append(walker->rendering, kept, json_array_get(items, index));
    }
    return kept;
}

static enum flow execute_for(struct walker *walker, struct scope *scope, const struct node *node) {
    struct rendering *rendering = walker->rendering;
    struct scope round = {.outer = scope};
    json_t *items = loop_items(walker, &round, node);
    json_t *loop = value_new_object(rendering, KIND_LOOP),
           *position = value_from_integer(rendering, 0);
    value_put(rendering, loop, "items", items);
    value_put(rendering, loop, "index0", position);
    enum flow flow = FLOW_ON;
    bool finished_one = false; // Jinja runs the else block unless some round reaches its end
    for (size_t index = 0;
         index < json_array_size(items) && flow != FLOW_BREAK && !rendering->failed; index++) {
        json_integer_set(position, (json_int_t)index);
        round.bindings.count = 0;
        bind(walker, &round, (struct binding){.name = "loop", .value = loop});
        assign(walker, &round, child(node, 0), json_array_get(items, index));
        flow = execute(walker, &round, child(node, 3));
        finished_one = finished_one || flow == FLOW_ON;
    }
    round.bindings.count = 0;
    flow = !finished_one && child(node, 4) ? execute(walker, &round, child(node, 4)) : FLOW_ON;
    ARRAY_FREE(&round.bindings);
    return flow;
}

static void execute_generation(struct walker *walker, struct scope *scope,
                               const struct node *node) {
    struct scope inner = {.outer = scope};
    size_t start = walker->text->bytes;
    execute(walker, &inner, child(node, 0));
    ARRAY_FREE(&inner.bindings);
    if (walker->text == &walker->output->text)
        ARRAY_PUSH(&walker->output->generations, (struct byte_range){start, walker->text->bytes});
}

static enum flow execute_kind(struct walker *walker, struct scope *scope, const struct node *node) {
    enum flow flow = FLOW_ON;
    switch (node->kind) {
    case NODE_BODY:
        for (size_t index = 0; index < node->children.count && flow == FLOW_ON; index++)
            flow = execute(walker, scope, child(node, index));
        return flow;
    case NODE_IF:
        for (size_t index = 0; index < node->children.count; index += 2)
            if (!child(node, index) || value_is_true(evaluate_child(walker, scope, node, index)))
                return execute(walker, scope, child(node, index + 1));
        return FLOW_ON;
    case NODE_FOR:
        return execute_for(walker, scope, node);
    case NODE_PRINT:
        format_plain(walker->rendering, walker->text, evaluate_child(walker, scope, node, 0));
        return FLOW_ON;
    case NODE_SET:
        assign(walker, scope, child(node, 0), evaluate_child(walker, scope, node, 1));
        return FLOW_ON;
    case NODE_MACRO:
        bind(
            walker, scope,
            (struct binding){node->name, value_new_object(walker->rendering, KIND_CALLABLE), node});
        return FLOW_ON;
    case NODE_GENERATION:
        execute_generation(walker, scope, node);
        return FLOW_ON;
    default:
        return node->kind == NODE_BREAK ? FLOW_BREAK : FLOW_CONTINUE;
    }
}

static enum flow execute(struct walker *walker, struct scope *scope, const struct node *node) {
    enum flow flow = enter(walker, node) ? execute_kind(walker, scope, node) : FLOW_BREAK;
    walker->depth--;
    return flow;
}

static bool render(const struct jinja_template *template, json_t *variables, time_t now,
                   bool strict, struct jinja_output *output, struct error *error) {
    output->text.bytes = output->generations.count = 0;
    buffer_append(&output->text, "", 0);
    struct rendering rendering;
    rendering_start(&rendering, now, error);
    struct walker walker = {&rendering, variables, output, &output->text, 0, strict};
    struct scope scope = {0};
    execute(&walker, &scope, template->body);
    ARRAY_FREE(&scope.bindings);
    return rendering_end(&rendering);
}

bool jinja_render(const struct jinja_template *template, json_t *variables, time_t now,
                  struct jinja_output *output, struct error *error) {
    return render(template, variables, now, false, output, error);
}

bool jinja_render_strict(const struct jinja_template *template, json_t *variables, time_t now,
                         struct jinja_output *output, struct error *error) {
    return render(template, variables, now, true, output, error);
}

void jinja_output_free(struct jinja_output *output) {
    buffer_free(&output->text);
    ARRAY_FREE(&output->generations);
}

void jinja_add_names(const struct jinja_template *template, json_t *names) {
    for (size_t index = 0; index < template->nodes.count; index++) {
        const struct node *node = template->nodes.items[index];
        if (node->kind == NODE_NAME || node->kind == NODE_ATTRIBUTE)
            json_object_set_new(names, node->name, json_true());
        else if (node->kind == NODE_ITEM && json_is_string(child(node, 1)->constant))
            json_object_set_new(names, json_string_value(child(node, 1)->constant), json_true());
    }
}
