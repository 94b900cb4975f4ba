hub = declare_dependency(dependencies: base)
