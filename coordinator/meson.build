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
