traind = executable('traind', 'batch.c', 'loss.c', 'main.c', 'objective.c', 'stream.c',
  'trainer.c',
  dependencies: [control, backend],
  build_rpath: program_build_rpath, install_rpath: program_install_rpath, install: true,
)
