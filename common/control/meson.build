control_needs = [job, zmq, threads]
control = declare_dependency(
  link_with: static_library('control', 'board.c', 'channel.c', 'fault.c', 'authenticator.c', 'key.c',
    'message.c', 'process.c', 'regions.c', 'rendezvous.c', 'spawner.c', 'status.c', 'worker.c',
    dependencies: control_needs),
  dependencies: control_needs,
)
