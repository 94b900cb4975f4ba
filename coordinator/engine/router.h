// The engine's side of the event loop. Messages and deaths become the state machine's events, its
// commands become messages, and replies to work go to their subscribers.
#pragma once

#include "coordinator/engine/state.h"

// Adds the engine's channels and its hook to the loop, all with the engine as their context.
void router_register(struct engine *engine);

// Gives the state machine an event, and sends its commands.
void router_step(struct engine *engine, struct event event);
