bridge = custom_target('bridge', input: 'bridge.py', output: 'bridge.inc', capture: true,
  command: [find_program('../embed.sh'), '@INPUT@'])

rewards_needs = [base, config, data, pcre2, curl, threads]
rewards = declare_dependency(
  link_with: static_library('rewards', 'builtin.c', 'child.c', 'program.c', 'reply.c', 'rewards.c',
    'url.c', bridge, dependencies: rewards_needs),
  dependencies: rewards_needs,
)
