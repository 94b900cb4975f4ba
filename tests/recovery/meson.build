test('recovery',
  executable('recovery_test', 'chaos_test.c', 'deaths_test.c', 'evaluate_test.c', 'faults_test.c',
    'fixed_inputs_test.c', 'fork_test.c', 'inputs_test.c', 'mixture_test.c', 'model_test.c',
    'neighbours_test.c', 'resume_test.c', 'sets_test.c', 'signals_test.c', 'space_test.c',
    'staleness_test.c', 'stuck_test.c', 'trial.c', dependencies: job_harness),
  args: '--jobs=4', # they mostly wait
  depends: programs, timeout: 900)
