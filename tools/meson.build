comparison_script = custom_target('comparison_script', input: 'inspection/comparison.js',
  output: 'comparison.inc', capture: true, command: [embed, '@INPUT@'])

inspect = executable('inspect', 'inspect.c', 'inspection/checkpoint_view.c',
  'inspection/comparison.c', 'inspection/comparison_view.c', 'inspection/job_view.c',
  'inspection/process_state.c', 'inspection/table.c', comparison_script,
  dependencies: [checkpoint, control, drawing, terminal], install: true,
)

programs = [coordinator, shardd, gend, traind, inspect]
