test('weights', executable('weights_test', 'adapter_test.c', 'architecture_test.c',
  'experts_test.c', 'format_test.c', 'initial_test.c', 'pickle_test.c', 'reader_test.c', 'units.c', 'writer_test.c',
  dependencies: [support, weights, backend]))
