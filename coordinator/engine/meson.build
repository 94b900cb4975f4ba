engine_needs = [remote, output, plan]
engine = declare_dependency(
  link_with: static_library('engine', 'admission.c', 'worker_group.c', 'engine.c', 'membership.c', 'machine.c',
    'remotes.c', 'overview.c', 'replica.c', 'signals.c', 'supervisor.c',
    dependencies: engine_needs),
  dependencies: engine_needs,
)
