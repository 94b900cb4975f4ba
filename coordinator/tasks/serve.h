// The task `serve`: answers the HTTP API for one model, until a signal.
#pragma once

#include "coordinator/episodes/episode.h"
#include "coordinator/tasks/run.h"

// What clients know the server by. It is kept when the job starts again after losing a shardd.
struct service {
    char listen[300];
    char api_key[EPISODE_KEY_BYTES]; // empty until the first start
};

// Finds what would be wrong with the address or the response template, before any weights are
// loaded.
bool service_prepare(struct service *service, const struct setup *setup, struct error *error);

// Returns true once a signal has ended it.
bool service_run(struct service *service, struct run *run, struct error *error);
