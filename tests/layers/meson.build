test('layers',
  executable('layers_test', 'layers_test.c', 'ranks.c', '../core/sample_jobs.c',
    '../weights/units.c', '../../shardd/checkpoint.c', '../../shardd/disk.c',
    '../../shardd/export.c',
    '../../shardd/holding.c', '../../shardd/load.c', '../../shardd/quantize.c', '../../shardd/update.c',
    '../../traind/batch.c', '../../traind/loss.c', '../../traind/objective.c',
    '../../traind/stream.c', '../../traind/trainer.c',
    dependencies: [support, plan, control, backend, checkpoint, threads]),
  timeout: 300)
