rl_needs = [data, episodes, rewards, sampler, libm]
rl = declare_dependency(
  link_with: static_library('rl', 'advantages.c', 'minibatch.c', 'trajectory.c',
    dependencies: rl_needs),
  dependencies: rl_needs,
)
