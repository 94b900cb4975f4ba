bridge = custom_target('bridge', input: 'bridge.py', output: 'bridge.inc', capture: true,
  command: [embed, '@INPUT@'])

rewards_needs = [base, config, data, pcre2, curl, threads]
rewards = declare_dependency(
  link_with: static_library('rewards', 'builtin.c', 'command.c', 'final_number.c', 'inputs.c',
    'numeral.c', 'process.c', 'program.c', 'python.c', 'reply.c', 'rewards.c', 'selectors.c',
    'url.c', bridge, dependencies: rewards_needs),
  dependencies: rewards_needs,
)
