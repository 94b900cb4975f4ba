loop_needs = [engine, setup]
loop = declare_dependency(
  link_with: static_library('loop', 'advantages.c', 'checkpoints.c', 'dealer.c',
    'episode.c', 'generation.c', 'inference.c',
    'optimizer.c', 'packer.c', 'passes.c', 'reinforcement.c', 'results.c', 'rollout.c', 'run.c',
    'steps.c', 'summary.c', 'supervised.c',
    dependencies: loop_needs),
  dependencies: loop_needs,
)
