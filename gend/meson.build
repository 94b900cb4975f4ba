scheduler = declare_dependency(
  link_with: static_library('scheduler', 'page_cache.c', 'scheduler.c', 'state_pool.c',
    dependencies: [base, xxhash]),
  dependencies: [base, xxhash],
)

gend = executable('gend', 'attach.c', 'main.c', 'runner.c',
  dependencies: [remote, scheduler],
  build_rpath: program_build_rpath, install_rpath: program_install_rpath, install: true,
)
