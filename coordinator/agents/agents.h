// The programs that run episodes: an agent, or a built-in loop round tools and an environment.
//
// Each asks for its turns over HTTP, so this knows nothing of tokens. It starts tasks in child
// processes, and says how they have ended. A task is one episode, or all those of a prompt.
#pragma once

#include "coordinator/config/config.h"

struct agents;

// Imports the user's code, and connects to MCP servers. It fails soon after `stop_signal` returns
// other than 0. `config` must outlive the result.
struct agents *agents_open(const struct config *config, int (*stop_signal)(void),
                           struct error *error);
void agents_close(struct agents *agents); // kills what still runs; takes NULL

struct agent_traits {
    bool takes_groups;   // a task must have all the episodes of a prompt
    bool gives_reward;   // or at least it may
    bool needs_messages; // a prompt cannot be raw text
    bool needs_calls;    // the model's calls of tools must be understood
};

struct agent_traits agents_traits(const struct agents *agents);

// Returns the task's id; they count up by one. It takes the reference to `task`, which has:
//   base_url, model   of the HTTP API
//   api_keys          one for each episode
//   sample            the row and its prompt, as rewards_describe gives them
//   sampling          the job's settings, under vLLM's names
//   end_texts         the tokens that end a turn, as text
int64_t agents_start(struct agents *agents, json_t *task);
// Kills a task that has not ended. Nothing more is heard of it.
void agents_cancel(struct agents *agents, int64_t id);

// Readable when agents_poll has work. It must also be called every tick, since a death wakes none.
int agents_descriptor(const struct agents *agents);
// Does not block. It fails for a fault that every episode would meet.
bool agents_poll(struct agents *agents, struct error *error);

// Takes the next task that has ended, or returns NULL. The caller releases the object, which has
// "id", and either "failure" (the text of why) or "episodes". Each of those has "failure" or:
//   scores         by name, {"value", "extras"} of the rewards that the program has computed
//   no_reward      if there is no score "agent": the text of what the agent gave instead
//   tool_errors    if known
//   tool_rewards   what verl's tools have given, if any
json_t *agents_next(struct agents *agents);
