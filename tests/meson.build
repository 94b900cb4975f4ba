criterion = dependency('criterion', required: get_option('tests'))
if not criterion.found()
  subdir_done()
endif

subdir('support')
subdir('ops')
subdir('weights')
subdir('config')
subdir('text')
subdir('data')
subdir('rewards')
subdir('core')
subdir('layers')
subdir('jobs')
subdir('output')
subdir('recovery')
subdir('releases')
subdir('cluster')
subdir('serve')
subdir('agents')
subdir('fuzz')

# These start workers themselves, so they must lie as deep in the build tree as those do.
test('sampler',
  executable('sampler_test', 'sampler/sampler_test.c', 'sampler/live_job.c',
    dependencies: [support, tasks], build_rpath: program_build_rpath),
  depends: programs, timeout: 300)
test('episodes',
  executable('episodes_test', 'serve/episodes_test.c', 'sampler/live_job.c',
    dependencies: [support, tasks], build_rpath: program_build_rpath),
  depends: programs, timeout: 300)
