lifecycle_needs = [tasks]
lifecycle = declare_dependency(
  link_with: static_library('lifecycle', 'best.c', 'changed_rows.c', 'checkpoints.c', 'cluster.c',
    'evaluate.c', 'evaluated_model.c', 'fork.c', 'held_checkpoint.c', 'inputs.c', 'lifecycle.c',
    'lookahead_file.c', 'preview.c', 'results.c', 'resume.c', 'steps.c',
    dependencies: lifecycle_needs),
  dependencies: lifecycle_needs,
)
