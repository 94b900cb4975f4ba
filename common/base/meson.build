base_needs = [declare_dependency(include_directories: root), jansson, libm]
base = declare_dependency(
  link_with: static_library('base', 'dtype.c', 'error.c', 'file.c', 'glob.c', 'memory.c',
    dependencies: base_needs, override_options: ['optimization=3']),
  dependencies: base_needs,
)
