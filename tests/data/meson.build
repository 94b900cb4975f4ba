test('data', executable('data_test', 'field_test.c', 'format_test.c', 'job.c', 'mixture_test.c',
  'selection_test.c', 'shape_test.c', 'template_test.c', 'trial.c', c_args: '-Wno-missing-field-initializers',
  dependencies: [support, data]))

executable('data_show', 'job.c', 'show.c', dependencies: data)
