inspect = executable('inspect', 'inspect.c', 'inspection/checkpoint_view.c',
  'inspection/job_view.c', 'inspection/table.c', 'inspection/vitals.c',
  dependencies: [checkpoint, control, terminal], install: true,
)

programs = [coordinator, shardd, gend, traind, inspect]
