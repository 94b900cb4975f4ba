// Models of published sizes, the demands of their jobs, and their plans on one H100.
#pragma once

#include "tests/core/sample_jobs.h"

enum size { QWEN_1_5B, QWEN_4B, QWEN_8B, QWEN_32B, QWEN_30B_A3B, QWEN3_5_4B };

struct outcome {
    struct plan plan;
    double seconds; // infinite if the job does not fit
    double running; // samples of full length that are decoded at once
};

struct model_shape qwen(enum size size);
struct job *gpu_job(struct model_shape shape, int32_t lora_rank, int32_t ranks);
struct demand rl_demand(int32_t prompts, int32_t group, int32_t prompt, int32_t fresh);
struct demand sft_demand(int32_t rows, int32_t tokens);
void add_evaluation(struct demand *demand, int32_t rows, int32_t group, int32_t fresh);
struct plan_request on_h100(struct demand demand);
struct outcome outcome_of(struct job *job, struct plan_request request);
