test('agents', executable('agents_test', 'episodes_test.c', dependencies: job_harness),
  depends: programs, timeout: 600)
