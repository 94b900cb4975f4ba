config_needs = [base, hub, libyaml]
config = declare_dependency(
  link_with: static_library('config', 'changes.c', 'data_keys.c', 'deepspeed.c', 'document.c',
    'keys.c', 'load.c', 'loader.c', 'lookup.c', 'manual.c', 'paths.c', 'read.c', 'resolved.c',
    'schedule.c', 'settle.c', 'yaml_file.c', 'yaml_scalar.c', dependencies: config_needs),
  dependencies: config_needs,
)
