test('text', executable('text_test', 'chat_test.c', 'folder_test.c', 'jinja_test.c',
  'tokenizer_test.c', dependencies: [support, text, threads, zlib]), timeout: 120)

# For tests/peers/test_chat_templates.py.
executable('text-driver', 'driver.c', dependencies: text)
