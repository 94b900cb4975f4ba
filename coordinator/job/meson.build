lifecycle_needs = [loop]
lifecycle = declare_dependency(
  link_with: static_library('lifecycle', 'cluster.c', 'inputs.c', 'lifecycle.c', 'resume.c',
    dependencies: lifecycle_needs),
  dependencies: lifecycle_needs,
)
