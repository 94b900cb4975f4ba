backend_needs = [base, cpu, dl]
backend = declare_dependency(
  link_with: static_library('backend', 'backend.c', dependencies: backend_needs),
  dependencies: backend_needs,
)

# A program that opens a back end finds the CUDA library through these.
program_build_rpath = '$ORIGIN/../cuda:$ORIGIN/../../cuda'
program_install_rpath = '$ORIGIN/../' + get_option('libdir') + '/baton'
