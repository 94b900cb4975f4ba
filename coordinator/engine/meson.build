engine_needs = [outpost, output, plan]
engine = declare_dependency(
  link_with: static_library('engine', 'admission.c', 'crew.c', 'engine.c', 'guests.c', 'machine.c',
    'outposts.c', 'overview.c', 'replica.c', 'signals.c', 'supervisor.c',
    dependencies: engine_needs),
  dependencies: engine_needs,
)
