setup_needs = [agents, backend, checkpoint, config, data, events, hub, output, plan, remote, rewards, text, weights]
setup = declare_dependency(
  link_with: static_library('setup', 'models.c', 'extent.c', 'first_start.c',
    'generation_settings.c', 'model_files.c', 'scoring_position.c',
    'hardware.c', 'launcher.c', 'setup.c',
    dependencies: setup_needs),
  dependencies: setup_needs,
)
