// The one RL loop. PPO, GRPO and the rest are settings of it.
#pragma once

#include "coordinator/loop/run.h"

extern const struct task_parts reinforcement_task;
