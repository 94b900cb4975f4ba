support_needs = [base, criterion]
support = declare_dependency(
  link_with: static_library('support', 'support.c', dependencies: support_needs,
    c_args: ['-DSOURCE_ROOT="@0@"'.format(meson.project_source_root()),
             '-DBUILD_ROOT="@0@"'.format(meson.project_build_root())]),
  dependencies: support_needs,
)
