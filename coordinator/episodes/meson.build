episodes_needs = [crypto, data, sampler, trainer, xxhash]
episodes = declare_dependency(
  link_with: static_library('episodes', 'branches.c', 'decoder.c', 'episodes.c', 'exchange.c',
    'history.c', 'prompt.c', 'rendering.c', 'scores.c', 'suffix.c', dependencies: episodes_needs),
  dependencies: episodes_needs,
)
