sample = declare_dependency(
  link_with: static_library('sample', 'sample.c', dependencies: base),
  dependencies: base,
)

subdir('hub')
subdir('config')
subdir('text')
subdir('data')
subdir('rewards')
subdir('output')
subdir('plan')
subdir('engine')
subdir('setup')
subdir('loop')

coordinator = executable('coordinator', 'cluster.c', 'conduct.c', 'inputs.c', 'main.c',
  'resume.c', dependencies: loop,
  build_rpath: program_build_rpath, install_rpath: program_install_rpath, install: true,
)
