// A stack machine for pickles of protocols 2 to 5, which builds values and does nothing else. It
// does not recurse, so the limits on bytes and values are all that it needs.
#include "common/weights/pickle.h"

#include <string.h>

struct machine {
    struct pickle_stream *stream;
    ARRAY(struct pickle_value *) stack, memo;
    ARRAY(size_t) marks; // heights of the stack
    struct error *error;
};

static bool damaged(struct machine *machine) {
    return error_set(machine->error, "the pickle is damaged at byte %zu",
                     machine->stream->position);
}

static const unsigned char *take(struct machine *machine, uint64_t bytes) {
    struct pickle_stream *stream = machine->stream;
    if (bytes > stream->bytes - stream->position) {
        stream->exhausted = true;
        error_set(machine->error, "the pickle is cut off");
        return NULL;
    }
    stream->position += bytes;
    return stream->data + stream->position - bytes;
}

static uint64_t little_endian(const unsigned char *data, size_t bytes) {
    uint64_t value = 0;
    for (size_t i = 0; i < bytes; i++)
        value |= (uint64_t)data[i] << 8 * i;
    return value;
}

static struct pickle_value *new_value(struct machine *machine, enum pickle_kind kind) {
    struct pickle_value *value = NEW(struct pickle_value, 1);
    value->kind = kind;
    ARRAY_PUSH(&machine->stream->values, value);
    return value;
}

static struct pickle_value *push(struct machine *machine, enum pickle_kind kind) {
    struct pickle_value *value = new_value(machine, kind);
    ARRAY_PUSH(&machine->stack, value);
    return value;
}

// How many values an operation can reach: those above the latest mark.
static size_t depth(const struct machine *machine) {
    size_t marks = machine->marks.count;
    return machine->stack.count - (marks ? machine->marks.items[marks - 1] : 0);
}

static struct pickle_value *top(const struct machine *machine) {
    return machine->stack.items[machine->stack.count - 1];
}

static struct pickle_value *pop(struct machine *machine) {
    return machine->stack.items[--machine->stack.count];
}

static const char *keep_text(struct machine *machine, char *text) {
    ARRAY_PUSH(&machine->stream->texts, text);
    return text;
}

static bool push_plain(struct machine *machine, uint64_t kind) {
    return push(machine, (enum pickle_kind)kind);
}

static bool push_unsigned(struct machine *machine, uint64_t value) {
    push(machine, PICKLE_INTEGER)->integer = (int64_t)value;
    return true;
}

static bool push_signed(struct machine *machine, uint64_t value) {
    return push_unsigned(machine, (uint64_t)(int64_t)(int32_t)value);
}

static bool push_long(struct machine *machine, uint64_t bytes) {
    const unsigned char *data = take(machine, bytes);
    if (!data)
        return false;
    if (bytes > 8)
        return push(machine, PICKLE_OPAQUE);
    bool extends_sign = bytes > 0 && bytes < 8 && data[bytes - 1] >= 0x80;
    return push_unsigned(machine,
                         little_endian(data, bytes) | (extends_sign ? UINT64_MAX << 8 * bytes : 0));
}

static bool push_real(struct machine *machine, uint64_t bits) {
    (void)bits;
    return push(machine, PICKLE_OPAQUE);
}

static bool push_text(struct machine *machine, uint64_t bytes) {
    const unsigned char *data = take(machine, bytes);
    if (!data)
        return false;
    if (bytes > MAX_PICKLE_TEXT_BYTES)
        return error_set(machine->error, "the pickle has a text past the limit of %d bytes",
                         MAX_PICKLE_TEXT_BYTES);
    char *text = memcpy(NEW(char, bytes + 1), data, bytes);
    push(machine, PICKLE_TEXT)->text = keep_text(machine, text);
    return true;
}

static bool push_line(struct machine *machine) {
    const struct pickle_stream *stream = machine->stream;
    const unsigned char *start = stream->data + stream->position;
    const unsigned char *end = memchr(start, '\n', stream->bytes - stream->position);
    return push_text(machine, end ? (uint64_t)(end - start) : UINT64_MAX) && take(machine, 1);
}

static bool name_global(struct machine *machine, uint64_t unused) {
    (void)unused;
    const struct pickle_value *name = pop(machine), *module = pop(machine);
    if (name->kind != PICKLE_TEXT || module->kind != PICKLE_TEXT)
        return damaged(machine);
    const char *global = keep_text(machine, text_format("%s.%s", module->text, name->text));
    if (!machine->stream->is_known(global)) {
        error_set(machine->error, "the pickle asks for %s, and Baton loads only tensors", global);
        return error_hint(machine->error, "save the model with transformers' save_pretrained");
    }
    push(machine, PICKLE_GLOBAL)->text = global;
    return true;
}

static bool read_global(struct machine *machine, uint64_t unused) {
    for (int line = 0; line < 2; line++) // the module, then the name
        if (!push_line(machine))
            return false;
    return name_global(machine, unused);
}

static bool call(struct machine *machine, uint64_t unused) {
    (void)unused;
    const struct pickle_value *arguments = pop(machine), *global = pop(machine);
    if (global->kind != PICKLE_GLOBAL)
        return damaged(machine);
    struct pickle_value *value = push(machine, PICKLE_CALL);
    value->text = global->text;
    value->argument = arguments;
    return true;
}

static bool refer(struct machine *machine, uint64_t unused) {
    (void)unused;
    const struct pickle_value *identity = pop(machine);
    push(machine, PICKLE_REFERENCE)->argument = identity;
    return true;
}

// An object's state, such as a state_dict's `_metadata`, holds no weights.
static bool drop_state(struct machine *machine, uint64_t unused) {
    (void)unused;
    return pop(machine);
}

static bool ignore(struct machine *machine, uint64_t unused) {
    (void)machine, (void)unused;
    return true;
}

static bool mark(struct machine *machine, uint64_t unused) {
    (void)unused;
    ARRAY_PUSH(&machine->marks, machine->stack.count);
    return true;
}

static void move_items(struct machine *machine, size_t count, struct pickle_value *container) {
    machine->stack.count -= count;
    for (size_t i = 0; i < count; i++)
        ARRAY_PUSH(&container->items, machine->stack.items[machine->stack.count + i]);
}

static bool make_tuple(struct machine *machine, uint64_t count) {
    struct pickle_value *tuple = new_value(machine, PICKLE_SEQUENCE);
    move_items(machine, count, tuple);
    ARRAY_PUSH(&machine->stack, tuple);
    return true;
}

// Moves `count` values into the one below them.
static bool extend(struct machine *machine, uint64_t count, bool pairs) {
    if (depth(machine) <= count)
        return damaged(machine);
    struct pickle_value *container = machine->stack.items[machine->stack.count - count - 1];
    bool has_pairs = container->kind == PICKLE_DICTIONARY || container->kind == PICKLE_CALL;
    if (pairs ? !has_pairs || count % 2 : container->kind != PICKLE_SEQUENCE)
        return damaged(machine);
    move_items(machine, count, container);
    return true;
}

static bool append(struct machine *machine, uint64_t count) {
    return extend(machine, count, false);
}

static bool set_items(struct machine *machine, uint64_t count) {
    return extend(machine, count, true);
}

static bool remember(struct machine *machine, uint64_t index) {
    if (index > MAX_PICKLE_VALUES)
        return damaged(machine);
    while (machine->memo.count <= index)
        ARRAY_PUSH(&machine->memo, NULL);
    machine->memo.items[index] = top(machine);
    return true;
}

static bool remember_next(struct machine *machine, uint64_t unused) {
    (void)unused;
    return remember(machine, machine->memo.count);
}

static bool recall(struct machine *machine, uint64_t index) {
    if (index >= machine->memo.count || !machine->memo.items[index])
        return damaged(machine);
    ARRAY_PUSH(&machine->stack, machine->memo.items[index]);
    return true;
}

enum { STOP = '.' };

// `run` gets the number in the next `operand_bytes` bytes; or the count of values since the latest
// mark, which is removed; or else `constant`. The comments give pickletools' names.
static const struct opcode {
    bool (*run)(struct machine *, uint64_t operand);
    uint8_t operand_bytes, constant;
    bool marked;
    uint8_t needs; // values on the stack
} opcodes[256] = {
    [0x80] = {ignore, .operand_bytes = 1},               // PROTO
    [0x95] = {ignore, .operand_bytes = 8},               // FRAME
    [STOP] = {ignore, .needs = 1},                       // STOP
    ['('] = {.run = mark},                               // MARK
    ['N'] = {push_plain, .constant = PICKLE_NONE},       // NONE
    [0x88] = {push_unsigned, .constant = 1},             // NEWTRUE
    [0x89] = {push_unsigned, .constant = 0},             // NEWFALSE
    ['K'] = {push_unsigned, .operand_bytes = 1},         // BININT1
    ['M'] = {push_unsigned, .operand_bytes = 2},         // BININT2
    ['J'] = {push_signed, .operand_bytes = 4},           // BININT
    [0x8a] = {push_long, .operand_bytes = 1},            // LONG1
    ['G'] = {push_real, .operand_bytes = 8},             // BINFLOAT
    [0x8c] = {push_text, .operand_bytes = 1},            // SHORT_BINUNICODE
    ['X'] = {push_text, .operand_bytes = 4},             // BINUNICODE
    ['U'] = {push_text, .operand_bytes = 1},             // SHORT_BINSTRING
    ['T'] = {push_text, .operand_bytes = 4},             // BINSTRING
    [')'] = {make_tuple, .constant = 0},                 // EMPTY_TUPLE
    [0x85] = {make_tuple, .constant = 1, .needs = 1},    // TUPLE1
    [0x86] = {make_tuple, .constant = 2, .needs = 2},    // TUPLE2
    [0x87] = {make_tuple, .constant = 3, .needs = 3},    // TUPLE3
    ['t'] = {make_tuple, .marked = true},                // TUPLE
    [']'] = {push_plain, .constant = PICKLE_SEQUENCE},   // EMPTY_LIST
    ['a'] = {append, .constant = 1},                     // APPEND
    ['e'] = {append, .marked = true},                    // APPENDS
    ['}'] = {push_plain, .constant = PICKLE_DICTIONARY}, // EMPTY_DICT
    ['s'] = {set_items, .constant = 2},                  // SETITEM
    ['u'] = {set_items, .marked = true},                 // SETITEMS
    ['q'] = {remember, .operand_bytes = 1, .needs = 1},  // BINPUT
    ['r'] = {remember, .operand_bytes = 4, .needs = 1},  // LONG_BINPUT
    [0x94] = {remember_next, .needs = 1},                // MEMOIZE
    ['h'] = {recall, .operand_bytes = 1},                // BINGET
    ['j'] = {recall, .operand_bytes = 4},                // LONG_BINGET
    ['c'] = {.run = read_global},                        // GLOBAL
    [0x93] = {name_global, .needs = 2},                  // STACK_GLOBAL
    ['R'] = {call, .needs = 2},                          // REDUCE
    ['b'] = {drop_state, .needs = 2},                    // BUILD
    ['Q'] = {refer, .needs = 1},                         // BINPERSID
};

static bool step(struct machine *machine, unsigned char code) {
    const struct opcode *opcode = &opcodes[code];
    if (!opcode->run)
        return error_set(machine->error, "the pickle has the unknown opcode 0x%02x at byte %zu",
                         code, machine->stream->position - 1);
    if (machine->stream->values.count + machine->stack.count + machine->marks.count >
        MAX_PICKLE_VALUES)
        return error_set(machine->error, "the pickle has more than the limit of %d values",
                         MAX_PICKLE_VALUES);
    if (depth(machine) < opcode->needs || (opcode->marked && machine->marks.count == 0))
        return damaged(machine);

    uint64_t operand = opcode->constant;
    if (opcode->marked) {
        operand = depth(machine);
        machine->marks.count--;
    } else if (opcode->operand_bytes) {
        const unsigned char *data = take(machine, opcode->operand_bytes);
        if (!data)
            return false;
        operand = little_endian(data, opcode->operand_bytes);
    }
    return opcode->run(machine, operand);
}

const struct pickle_value *pickle_next(struct pickle_stream *stream, struct error *error) {
    struct machine machine = {.stream = stream, .error = error};
    ARRAY_RESERVE(&machine.stack, 1);
    const struct pickle_value *result = NULL;
    while (!result) {
        const unsigned char *code = take(&machine, 1);
        if (!code || !step(&machine, *code))
            break;
        if (*code == STOP)
            result = top(&machine);
    }
    ARRAY_FREE(&machine.stack);
    ARRAY_FREE(&machine.memo);
    ARRAY_FREE(&machine.marks);
    return result;
}

void pickle_free(struct pickle_stream *stream) {
    for (size_t i = 0; i < stream->values.count; i++) {
        ARRAY_FREE(&stream->values.items[i]->items);
        free(stream->values.items[i]);
    }
    for (size_t i = 0; i < stream->texts.count; i++)
        free(stream->texts.items[i]);
    ARRAY_FREE(&stream->values);
    ARRAY_FREE(&stream->texts);
}

const struct pickle_value *pickle_item(const struct pickle_value *sequence, size_t index,
                                       enum pickle_kind kind) {
    if (!sequence || sequence->kind != PICKLE_SEQUENCE || index >= sequence->items.count)
        return NULL;
    return sequence->items.items[index]->kind == kind ? sequence->items.items[index] : NULL;
}
