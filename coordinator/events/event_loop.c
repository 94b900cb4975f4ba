// Sources and hooks, round zmq_poll.
#include "coordinator/events/event_loop.h"

#include <zmq.h>

#include "coordinator/events/signals.h"

struct event_loop {
    ARRAY(struct event_handler) hooks;
    ARRAY(zmq_pollitem_t) sources;
    ARRAY(struct event_handler) handlers; // one for each source
    bool stop_deferred;
    bool running;
};

struct event_loop *event_loop_new(void) {
    return NEW(struct event_loop, 1);
}

void event_loop_free(struct event_loop *loop) {
    ARRAY_FREE(&loop->hooks);
    ARRAY_FREE(&loop->sources);
    ARRAY_FREE(&loop->handlers);
    free(loop);
}

void event_loop_add_channel(struct event_loop *loop, struct channel *channel,
                            struct event_handler handler) {
    ARRAY_PUSH(&loop->sources, (zmq_pollitem_t){.socket = channel->socket, .events = ZMQ_POLLIN});
    ARRAY_PUSH(&loop->handlers, handler);
}

void event_loop_add_descriptor(struct event_loop *loop, int descriptor,
                               struct event_handler handler) {
    ARRAY_PUSH(&loop->sources, (zmq_pollitem_t){.fd = descriptor, .events = ZMQ_POLLIN});
    ARRAY_PUSH(&loop->handlers, handler);
}

void event_loop_add_hook(struct event_loop *loop, struct event_handler handler) {
    ARRAY_PUSH(&loop->hooks, handler);
}

void event_loop_remove(struct event_loop *loop, const void *context) {
    INVARIANT(!loop->running);
    size_t kept = 0;
    for (size_t i = 0; i < loop->hooks.count; i++)
        if (loop->hooks.items[i].context != context)
            loop->hooks.items[kept++] = loop->hooks.items[i];
    loop->hooks.count = kept;

    kept = 0;
    for (size_t i = 0; i < loop->sources.count; i++) {
        if (loop->handlers.items[i].context == context)
            continue;
        loop->sources.items[kept] = loop->sources.items[i];
        loop->handlers.items[kept++] = loop->handlers.items[i];
    }
    loop->sources.count = loop->handlers.count = kept;
}

static bool call(struct event_handler handler, struct error *error) {
    return handler.handle(handler.context, error);
}

static bool serve(struct event_loop *loop, struct error *error) {
    for (size_t i = 0; i < loop->hooks.count; i++)
        if (!call(loop->hooks.items[i], error))
            return false;
    if (zmq_poll(loop->sources.items, (int)loop->sources.count,
                 (long)(EVENT_LOOP_TICK_SECONDS * 1000)) <= 0)
        return true; // the tick has passed, or a signal has come
    for (size_t i = 0; i < loop->sources.count; i++)
        if (loop->sources.items[i].revents && !call(loop->handlers.items[i], error))
            return false;
    return true;
}

bool event_loop_run_once(struct event_loop *loop, struct error *error) {
    INVARIANT(!loop->running);
    if (signals_stop() && !loop->stop_deferred)
        return error_set(error, "stopped by signal %d", signals_stop());
    loop->running = true;
    bool ok = serve(loop, error);
    loop->running = false;
    return ok;
}

void event_loop_defer_stop(struct event_loop *loop, bool deferred) {
    loop->stop_deferred = deferred;
}
