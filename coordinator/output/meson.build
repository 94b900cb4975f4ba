page = custom_target('page', input: 'page.html', output: 'page.inc', capture: true,
  command: [embed, '@INPUT@'])

output_needs = [config, data, job, terminal, weights]
output = declare_dependency(
  link_with: static_library('output', 'synopsis.c', 'journal.c', 'line.c', 'progress.c', 'report.c',
    'tensorboard.c', 'warnings.c', page, dependencies: output_needs),
  dependencies: output_needs,
)
