// The one RL loop. PPO, GRPO and the rest are settings of it.
#pragma once

#include "coordinator/tasks/run.h"

extern const struct task_functions reinforcement_task;
