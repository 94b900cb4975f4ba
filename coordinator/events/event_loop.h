// The coordinator's one event loop. Whoever has to wait runs it until a condition of its own holds:
//
//   while (!done)
//       if (!event_loop_run_once(loop, error))
//           return false;
//
// So every source is served during every wait, and whatever arrives goes to the handler that is
// registered for it. A handler never waits itself, and one that fails ends the wait with its error.
#pragma once

#include "common/control/channel.h"

// Short enough for a death or a signal to be noticed promptly, since neither wakes the loop.
#define EVENT_LOOP_TICK_SECONDS 0.05

struct event_handler {
    bool (*handle)(void *context, struct error *);
    void *context;
};

struct event_loop;

struct event_loop *event_loop_new(void);
void event_loop_free(struct event_loop *loop);

// The handler is called when the channel has a message, or the descriptor is readable.
void event_loop_add_channel(struct event_loop *loop, struct channel *channel,
                            struct event_handler handler);
void event_loop_add_descriptor(struct event_loop *loop, int descriptor,
                               struct event_handler handler);
// The handler is called before each wait, in the order of adding: so at least once a tick.
void event_loop_add_hook(struct event_loop *loop, struct event_handler handler);
// Removes every handler that has this context. Not from within a handler.
void event_loop_remove(struct event_loop *loop, const void *context);

// Calls the hooks, waits for a tick at most, and calls the handlers of the sources that are ready.
// Fails at once if a signal has asked the job to stop, unless stops are deferred.
bool event_loop_run_once(struct event_loop *loop, struct error *error);

void event_loop_defer_stop(struct event_loop *loop, bool deferred);
