test('output',
  executable('output_test', 'compare_test.c', 'console.c', 'inspect_test.c', 'journal_test.c', 'terminal_test.c',
    'warnings_test.c', dependencies: [job_harness, output]),
  depends: programs, timeout: 300)
