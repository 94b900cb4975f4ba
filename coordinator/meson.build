# The layers, from the bottom. A folder includes only those before it, which .ci/layers checks.
subdir('hub')
subdir('config')
subdir('text')
subdir('data')
subdir('rewards')
subdir('agents')
subdir('plan')
subdir('events')
subdir('output')
subdir('setup')
subdir('engine')
subdir('sampler')
subdir('trainer')
subdir('episodes')
subdir('http')
subdir('rl')
subdir('tasks')
subdir('job')

coordinator = executable('coordinator', 'main.c', dependencies: lifecycle,
  build_rpath: program_build_rpath, install_rpath: program_install_rpath, install: true,
)
