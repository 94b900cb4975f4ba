setup_needs = [agents, backend, checkpoint, config, data, events, hub, output, plan, remote, rewards, text, weights]
setup = declare_dependency(
  link_with: static_library('setup', 'extent.c', 'first_start.c', 'generation_settings.c',
    'hardware.c', 'launcher.c', 'model_files.c', 'models.c', 'parent.c', 'scoring_position.c',
    'setup.c',
    dependencies: setup_needs),
  dependencies: setup_needs,
)
