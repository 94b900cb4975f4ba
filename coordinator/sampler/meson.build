sampler_needs = [engine, text, xxhash]
sampler = declare_dependency(
  link_with: static_library('sampler', 'affinity.c', 'balancer.c', 'sampler.c',
    dependencies: sampler_needs),
  dependencies: sampler_needs,
)
