checkpoint_needs = [job, weights, xxhash]
checkpoint = declare_dependency(
  link_with: static_library('checkpoint', 'checkpoint.c', 'shard.c', 'weight_source.c',
    dependencies: checkpoint_needs),
  dependencies: checkpoint_needs,
)
