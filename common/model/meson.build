model_needs = [base]
model = declare_dependency(
  link_with: static_library('model', 'layout.c',
    dependencies: model_needs),
  dependencies: model_needs,
)
