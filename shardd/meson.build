shardd = executable('shardd', 'checkpoint.c', 'disk.c', 'export.c', 'gather.c', 'holding.c',
  'load.c', 'main.c', 'quantize.c', 'replica.c', 'update.c',
  dependencies: [control, backend, checkpoint, threads],
  build_rpath: program_build_rpath, install_rpath: program_install_rpath, install: true,
)
