build_name = vcs_tag(input: 'build.c.in', output: 'build.c',
  command: ['sh', meson.current_source_dir() / 'build.sh', meson.project_source_root(),
    cc.get_id() + ' ' + cc.version()])

outpost_needs = [control, backend]
outpost = declare_dependency(
  link_with: static_library('outpost', 'address.c', 'outpost.c', 'quarters.c', 'uplink.c',
    build_name, dependencies: outpost_needs),
  dependencies: outpost_needs,
)
