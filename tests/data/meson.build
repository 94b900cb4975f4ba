test('data', executable('data_test', 'field_test.c', 'format_test.c', 'job.c', 'mixture_test.c',
  'selection_test.c', 'shape_test.c', 'template_test.c', 'trial.c',
  c_args: ['-Wno-missing-field-initializers', '-DHAS_ARROW=@0@'.format(has_arrow.to_int())],
  dependencies: [support, data], build_rpath: program_build_rpath), depends: arrow_library)

executable('data_show', 'job.c', 'show.c', dependencies: data, build_rpath: program_build_rpath)
