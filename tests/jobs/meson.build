job_harness_needs = [support, jansson, libm]
job_harness = declare_dependency(
  link_with: static_library('job_harness', 'job.c', 'oracle.c', 'tensors.c',
    dependencies: job_harness_needs),
  dependencies: job_harness_needs,
)

test('jobs',
  executable('jobs_test', 'founding_test.c', 'maths_test.c', 'models_test.c', 'orphans_test.c',
    'placement_test.c', 'rows_test.c', 'sampling_test.c', dependencies: job_harness),
  depends: programs, timeout: 900)
