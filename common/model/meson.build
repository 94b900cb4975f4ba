model_needs = [base]
model = declare_dependency(
  link_with: static_library('model', 'activations.c', 'embedding.c', 'head.c', 'layer.c',
    'layout.c', 'model.c', 'site.c',
    dependencies: model_needs),
  dependencies: model_needs,
)
