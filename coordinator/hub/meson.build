hub_needs = [base, weights, curl]
hub = declare_dependency(
  link_with: static_library('hub', 'download.c', 'hub.c', 'name.c', 'repository.c', 'request.c',
    dependencies: hub_needs),
  dependencies: hub_needs,
)
