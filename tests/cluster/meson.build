test('cluster',
  executable('cluster_test', 'admission_test.c', 'affinity_test.c', 'attach_test.c', 'caller.c', 'balancer_test.c',
    'gpus_test.c', 'listen_test.c', 'hosts.c', 'launcher_test.c', 'nodes_test.c', 'paced.c', 'pieces_test.c',
    '../core/sample_jobs.c', '../recovery/trial.c', dependencies: [job_harness, tasks]),
  args: '--jobs=4', # they mostly wait
  depends: programs, timeout: 900)
