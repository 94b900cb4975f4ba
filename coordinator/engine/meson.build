engine_needs = [events, remote, output, plan]
engine = declare_dependency(
  link_with: static_library('engine', 'admission.c', 'engine.c', 'machine.c', 'membership.c',
    'overview.c', 'remotes.c', 'replica.c', 'router.c', 'supervisor.c', 'worker_group.c',
    dependencies: engine_needs),
  dependencies: engine_needs,
)
