http_needs = [episodes, microhttpd, remote]
http = declare_dependency(
  link_with: static_library('http', 'answers.c', 'endpoint.c', 'parameters.c', 'server.c',
    dependencies: http_needs),
  dependencies: http_needs,
)
