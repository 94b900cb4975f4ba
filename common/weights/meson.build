weights_needs = [base, model, libzip, threads, xxhash]
weights_architectures = files(
  'architectures/experts.c',
  'architectures/gemma.c',
  'architectures/gpt.c',
  'architectures/granite.c',
  'architectures/llama.c',
  'architectures/ministral.c',
  'architectures/olmo.c',
  'architectures/phi.c',
  'architectures/qwen3_5.c',
  'architectures/smollm.c',
)
weights = declare_dependency(
  link_with: static_library('weights', 'adapter.c', 'architecture.c', 'architecture_table.c',
    'bitsandbytes.c', 'carried.c',
    'catalog.c', 'initial.c', 'model_config.c', 'pickle.c', 'reader.c', 'replacements.c', 'rope.c', 'safetensors.c',
    'settings.c', 'slices.c', 'tensor_index.c', 'torch_file.c', 'writer.c', weights_architectures,
    dependencies: weights_needs),
  dependencies: weights_needs,
)
