page = custom_target('page', input: 'page.html', output: 'page.inc', capture: true,
  command: [embed, '@INPUT@'])

report_script = custom_target('report_script', input: 'report.js', output: 'report.inc',
  capture: true, command: [embed, '@INPUT@'])

tracker_client = custom_target('tracker_client', input: 'tracker_client.py',
  output: 'tracker_client.inc', capture: true, command: [embed, '@INPUT@'])

# `inspect` draws with these too.
drawing = declare_dependency(
  link_with: static_library('drawing', 'curves.c', 'line.c', 'page.c', page, dependencies: base),
  dependencies: base,
)

output_needs = [config, data, drawing, events, job, rewards, terminal, weights]
output = declare_dependency(
  link_with: static_library('output', 'synopsis.c', 'journal.c', 'progress.c', 'report.c',
    'tensorboard.c', 'trackers.c', 'warnings.c', report_script, tracker_client,
    dependencies: output_needs),
  dependencies: output_needs,
)
