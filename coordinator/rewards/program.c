// Sends calls to a reward's process, and after its death sends them again to a new one.
//
// A death with several calls under way cannot be laid on any. So each death halves how many run at
// once, each answer adds one back, and only a call that was alone has the death counted against it.
#include "coordinator/rewards/program.h"

#include <stdio.h>

#include "common/base/clock.h"

enum { ATTEMPTS = 4 };

struct program {
    const struct protocol *protocol;
    struct child_process process;
    int full_capacity;
    // For the next answer, to any call: overlapping calls may well wait for one another.
    double deadline;
};

bool program_open(struct scorer *scorer, const struct protocol *protocol, struct error *error) {
    struct program *program = scorer->state = NEW(struct program, 1);
    program->protocol = protocol;
    bool ok = protocol->start(scorer, &program->process, error);
    program->full_capacity = scorer->capacity;
    return ok;
}

void program_close(struct scorer *scorer) {
    struct program *program = scorer->state;
    process_end(&program->process);
    free(program);
}

static bool send_calls(struct scorer *scorer, struct call *calls, struct error *error) {
    struct program *program = scorer->state;
    struct child_process *process = &program->process;
    if (process->unanswered == 0)
        program->deadline = clock_now() + scorer->reward->timeout_seconds;
    for (struct call *call = calls; call; call = call->next) {
        call->pending = true;
        if (call->sent || process->unanswered >= scorer->capacity)
            continue;
        if (!program->protocol->send(process, call, error))
            return false;
        call->sent = true;
    }
    return true;
}

static bool receive_answer(struct scorer *scorer, struct call *calls, struct error *error) {
    struct program *program = scorer->state;
    struct call *call = calls;
    if (!program->protocol->receive(&program->process, calls, &call, error)) {
        scorer->failed = call;
        return false;
    }
    call->pending = false;
    program->deadline = clock_now() + scorer->reward->timeout_seconds;
    if (scorer->capacity < program->full_capacity)
        scorer->capacity++;
    return true;
}

// `error` says how the process died.
static bool restart(struct scorer *scorer, struct call *calls, struct error *error) {
    struct program *program = scorer->state;
    int under_way = program->process.unanswered;
    if (under_way == 1 && ++calls->deaths == ATTEMPTS)
        return error_hint(error,
                          "a new process died at each of %d attempts at this row: mend the "
                          "reward, or have it give null for what it cannot score",
                          ATTEMPTS);
    // Its own last words have already been passed on.
    fprintf(stderr, "warning: reward \"%s\": its process has died, and is started again\n",
            scorer->reward->name);
    process_end(&program->process);
    for (struct call *call = calls; call; call = call->next)
        call->sent = false;

    struct scorer again = *scorer; // what the first start has filled in stays
    again.needs = NULL;
    bool ok = program->protocol->start(&again, &program->process, error);
    json_decref(again.needs);
    scorer->capacity = (under_way + 1) / 2;
    return ok || error_context(error, "the process died, and does not start again");
}

bool program_score(struct scorer *scorer, struct call *calls, struct error *error) {
    struct program *program = scorer->state;
    if (!send_calls(scorer, calls, error))
        return false;
    switch (process_wait(&program->process, scorer->more, program->deadline, error)) {
    case PROCESS_ANSWERED:
        return receive_answer(scorer, calls, error);
    case PROCESS_WOKEN:
        return true;
    case PROCESS_DIED:
        return restart(scorer, calls, error);
    case PROCESS_LATE:
        error_set(error, "no answer within %g seconds", scorer->reward->timeout_seconds);
        return error_hint(error, "%s", program->protocol->timeout_hint);
    case PROCESS_FAILED:
        break;
    }
    return false;
}
