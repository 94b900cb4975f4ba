test('output',
  executable('output_test', 'console.c', 'inspect_test.c', 'journal_test.c', 'terminal_test.c',
    'warnings_test.c', dependencies: [job_harness, output]),
  depends: programs, timeout: 300)
