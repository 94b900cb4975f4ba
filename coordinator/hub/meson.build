hub_needs = [base, terminal, weights, crypto, curl]
hub = declare_dependency(
  link_with: static_library('hub', 'digest.c', 'download.c', 'environment.c', 'hub.c', 'name.c',
    'partial.c', 'repository.c', 'request.c', dependencies: hub_needs),
  dependencies: hub_needs,
)
