tasks_needs = [http, rl, sampler, setup, trainer]
tasks = declare_dependency(
  link_with: static_library('tasks', 'episode_rollout.c', 'inference.c', 'policy_update.c',
    'prompts.c', 'reinforcement.c', 'reward_models.c', 'rewarding.c', 'rollout.c', 'run.c',
    'sample_log.c', 'scoring.c', 'self_test.c', 'serve.c', 'summary.c', 'supervised.c', 'update.c',
    dependencies: tasks_needs),
  dependencies: tasks_needs,
)
