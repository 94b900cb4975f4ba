output_needs = [base]
output = declare_dependency(
  link_with: static_library('output', 'journal.c', dependencies: output_needs),
  dependencies: output_needs,
)
