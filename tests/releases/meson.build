test('releases',
  executable('releases_test', 'interface_test.c', 'release.c', 'resume_test.c',
    dependencies: job_harness),
  depends: programs, timeout: 900)
