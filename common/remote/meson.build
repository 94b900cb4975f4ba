remote_needs = [control, backend]
remote = declare_dependency(
  link_with: static_library('remote', 'address.c', 'remote.c', 'local_workers.c', 'uplink.c',
    dependencies: remote_needs),
  dependencies: remote_needs,
)
