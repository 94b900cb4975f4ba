python.install_sources(
  'baton/__init__.py', 'baton/_coordinator.py', 'baton/_errors.py', 'baton/_functions.py',
  'baton/_inputs.py', 'baton/_job.py', 'baton/_output.py', 'baton/_rows.py', 'baton/_run.py',
  'baton/py.typed', subdir: 'baton',
)
