experts_sources = files('decode_hopper.cu', 'experts.cu', 'hopper.cu', 'portable.cu', 'route.cu', 'rows.cu')
