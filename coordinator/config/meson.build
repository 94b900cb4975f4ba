config = declare_dependency(dependencies: base)
