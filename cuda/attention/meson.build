attention_sources = files('backward.cu', 'decode.cu', 'forward.cu', 'forward_hopper.cu',
  'keys_hopper.cu', 'prepare.cu', 'queries_hopper.cu', 'split.cu')
