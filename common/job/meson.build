job_needs = [model]
job = declare_dependency(
  link_with: static_library('job', 'job.c', 'partition.c', 'pieces.c', 'workspace.c',
    dependencies: job_needs),
  dependencies: job_needs,
)
