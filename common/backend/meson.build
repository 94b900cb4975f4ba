backend_needs = [base, cpu, dl]
backend = declare_dependency(
  link_with: static_library('backend', 'backend.c', dependencies: backend_needs),
  dependencies: backend_needs,
)

# A program finds the CUDA library and the Arrow module through these.
program_build_rpath = ':'.join(['$ORIGIN/../cuda', '$ORIGIN/../../cuda', '$ORIGIN/data/arrow',
  '$ORIGIN/../../coordinator/data/arrow'])
program_install_rpath = '$ORIGIN/../' + get_option('libdir') + '/baton'
