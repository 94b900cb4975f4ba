hub_needs = [base, curl]
hub = declare_dependency(
  link_with: static_library('hub', 'name.c',
    dependencies: hub_needs),
  dependencies: hub_needs,
)
