terminal_needs = [base, utf8proc]
terminal = declare_dependency(
  link_with: static_library('terminal', 'terminal.c', dependencies: terminal_needs),
  dependencies: terminal_needs,
)
