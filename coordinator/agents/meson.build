agents_python = []
foreach name : ['episode_pool', 'episode_programs', 'mcp_gateway', 'timed_calls', 'tool_schema',
    'toolbox', 'turn_loops']
  agents_python += custom_target(name, input: name + '.py', output: name + '.inc', capture: true,
    command: [embed, '@INPUT@'])
endforeach

agents_needs = [rewards, text]
agents = declare_dependency(
  link_with: static_library('agents', 'agents.c', 'command.c', 'pool.c', agents_python,
    dependencies: agents_needs),
  dependencies: agents_needs,
)
