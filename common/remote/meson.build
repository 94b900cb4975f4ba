build_name = vcs_tag(input: 'build.c.in', output: 'build.c',
  command: ['sh', meson.current_source_dir() / 'build.sh', meson.project_source_root(),
    cc.get_id() + ' ' + cc.version()])

remote_needs = [control, backend]
remote = declare_dependency(
  link_with: static_library('remote', 'address.c', 'remote.c', 'local_workers.c', 'uplink.c',
    build_name, dependencies: remote_needs),
  dependencies: remote_needs,
)
