# For tests/peers/test_responses.py. Its own sampler takes the place of the library's.
executable('scripted-endpoint', 'scripted.c', dependencies: http)
