shardd = executable('shardd', 'export.c', 'holding.c', 'load.c', 'main.c', 'update.c',
  dependencies: [control, backend, weights],
  build_rpath: program_build_rpath, install_rpath: program_install_rpath, install: true,
)
