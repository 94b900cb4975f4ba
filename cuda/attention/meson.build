attention_sources = files('across_heads.cu', 'backward.cu', 'backward_256.cu', 'decode.cu',
  'deltas.cu', 'forward.cu', 'forward_256.cu', 'forward_hopper.cu', 'fused_hopper.cu', 'gate.cu',
  'keys_hopper.cu', 'prepare.cu', 'queries_hopper.cu', 'split.cu')
