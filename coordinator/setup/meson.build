setup_needs = [backend, checkpoint, config, data, events, hub, output, plan, remote, rewards, text, weights]
setup = declare_dependency(
  link_with: static_library('setup', 'models.c', 'extent.c', 'first_start.c', 'hardware.c', 'launcher.c', 'setup.c',
    dependencies: setup_needs),
  dependencies: setup_needs,
)
