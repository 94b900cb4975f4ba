test('config', executable('config_test', 'deepspeed_test.c', 'hub_test.c', 'loading.c',
  'mistakes_test.c', 'mock_hub.c', 'resolved_test.c', 'values_test.c', 'yaml_test.c',
  dependencies: [support, config, hub, threads]))
