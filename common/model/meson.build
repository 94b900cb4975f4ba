model_needs = [base]
model = declare_dependency(
  link_with: static_library('model', 'activations.c', 'attention.c', 'delta.c', 'embedding.c',
    'experts.c', 'head.c', 'layer.c', 'layout.c', 'mlp.c', 'model.c', 'parallel.c', 'positions.c',
    'shape.c', 'sublayer.c', 'tensor.c', 'unit_pass.c',
    dependencies: model_needs),
  dependencies: model_needs,
)
