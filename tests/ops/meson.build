ops_sources = files('attention.c', 'reference.c', 'rig.c', 'test_attention.c', 'test_flat.c',
  'test_gpu.c', 'test_gradients.c', 'test_linear.c', 'test_processes.c', 'test_rows.c',
  'test_tokens.c')

ops_sources += files('test_adapters.c', 'test_attention_edges.c', 'test_attention_partitions.c',
  'test_add.c', 'test_nf4.c', 'test_cuda_failures.c')
ops_sources += files('reference_experts.c', 'test_experts.c')

ops_sources += files('delta.c', 'test_delta.c', 'test_delta_states.c')

test('ops', executable('test_ops', ops_sources, dependencies: [backend, support],
    build_rpath: program_build_rpath),
  depends: cuda_library, timeout: 300)
