config_needs = [base, hub]
config = declare_dependency(
  link_with: static_library('config', 'changes.c', 'deepspeed.c', 'document.c', 'keys.c', 'load.c',
    'loader.c', 'lookup.c', 'manual.c', 'paths.c', 'read.c', 'resolved.c', 'schedule.c', 'settle.c',
    dependencies: config_needs),
  dependencies: config_needs,
)
