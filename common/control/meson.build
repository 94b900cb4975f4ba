build_name = vcs_tag(input: 'build.c.in', output: 'build.c',
  command: ['sh', meson.current_source_dir() / 'build.sh', meson.project_source_root(),
    cc.get_id() + ' ' + cc.version()])

control_needs = [job, zmq, threads]
control = declare_dependency(
  link_with: static_library('control', 'board.c', 'channel.c', 'fault.c', 'authenticator.c', 'key.c',
    'message.c', 'process.c', 'regions.c', 'rendezvous.c', 'spawner.c', 'status.c', 'worker.c',
    build_name, dependencies: control_needs),
  dependencies: control_needs,
)
