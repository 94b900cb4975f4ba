engine_needs = [control, output]
engine = declare_dependency(
  link_with: static_library('engine', 'crew.c', 'engine.c', 'machine.c', 'signals.c',
    'supervisor.c',
    dependencies: engine_needs),
  dependencies: engine_needs,
)
