rewards_run = executable('rewards_run', 'batch.c', 'run.c', dependencies: rewards)

test('rewards', executable('rewards_test', 'batch.c', 'builtin_test.c', 'command_test.c',
  'python_test.c', 'trial.c', 'url_test.c', dependencies: [support, rewards]),
  depends: rewards_run, timeout: 120)
