rewards_python = []
foreach name : ['bridge', 'user_code']
  rewards_python += custom_target(name, input: name + '.py', output: name + '.inc', capture: true,
    command: [embed, '@INPUT@'])
endforeach

rewards_needs = [base, config, data, pcre2, curl, threads, xxhash]
rewards = declare_dependency(
  link_with: static_library('rewards', 'builtin.c', 'command.c', 'final_number.c', 'inputs.c',
    'interpreter.c', 'numeral.c', 'process.c', 'program.c', 'python.c', 'reply.c', 'rewards.c',
    'selectors.c', 'url.c', rewards_python, dependencies: rewards_needs),
  dependencies: rewards_needs,
)
