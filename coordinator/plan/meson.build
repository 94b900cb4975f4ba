plan_needs = [job, weights, libm]
plan = declare_dependency(
  link_with: static_library('plan', 'cache.c', 'describe.c', 'estimate.c', 'footprint.c',
    'generation.c', 'gpus.c', 'planner.c', 'traffic.c',
    dependencies: plan_needs),
  dependencies: plan_needs,
)
