// The warnings that save a run. They are pure functions of the configuration and the lines so far,
// so a resumed job that reads its lines again knows which have been given.
#pragma once

#include "coordinator/config/config.h"

// Starts zeroed, but for `config`.
struct watch {
    const struct config *config;
    json_t *first, *recent; // arrays of metric lines
    uint32_t given;         // a bit for each rule
};

// Each returns a new array of {"kind", "step", "message", "hint"}. No kind comes twice.
json_t *warnings_at_start(const struct config *config);
json_t *warnings_after_step(struct watch *watch, json_t *line);
json_t *warnings_after_evaluation(const struct config *config, const json_t *line);

void watch_free(struct watch *watch);
