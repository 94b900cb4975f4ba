events_needs = [control]
events = declare_dependency(
  link_with: static_library('events', 'event_loop.c', 'signals.c', dependencies: events_needs),
  dependencies: events_needs,
)
