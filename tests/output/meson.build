test('output',
  executable('output_test', 'compare_test.c', 'console.c', 'inspect_test.c', 'journal_test.c', 'preview_test.c',
    'terminal_test.c', 'warnings_test.c', '../config/mock_hub.c',
    dependencies: [job_harness, output, threads]),
  depends: programs, timeout: 300)
