sampler_needs = [engine, text]
sampler = declare_dependency(
  link_with: static_library('sampler', 'balancer.c', 'sampler.c', dependencies: sampler_needs),
  dependencies: sampler_needs,
)
