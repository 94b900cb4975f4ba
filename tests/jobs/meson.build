job_harness_needs = [support, jansson, libm]
job_harness = declare_dependency(
  link_with: static_library('job_harness', 'job.c', 'oracle.c', 'tensors.c',
    dependencies: job_harness_needs),
  dependencies: job_harness_needs,
)

test('jobs',
  executable('jobs_test', 'architectures_test.c',
    'founding_test.c', 'loop_test.c', 'maths_test.c', 'memory_test.c',
    'mistakes_test.c', 'models_test.c', 'orphans_test.c', 'pipeline_test.c', 'placement_test.c',
    'parallel_test.c', 'plan_test.c', 'quantized_test.c',
    'recurrent_test.c', 'rewards_test.c', 'rows_test.c', 'sampling_test.c', 'selection_test.c',
    dependencies: [job_harness, threads]),
  depends: programs, timeout: 900)
