delta_sources = files('backward.cu', 'decode.cu', 'forward.cu', 'gradients.cu', 'reverse.cu')
