attention_sources = files('backward.cu', 'decode.cu', 'forward.cu', 'prepare.cu')
