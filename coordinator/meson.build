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
subdir('job')

coordinator = executable('coordinator', 'main.c', dependencies: lifecycle,
  build_rpath: program_build_rpath, install_rpath: program_install_rpath, install: true,
)
