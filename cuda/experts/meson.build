experts_sources = files('experts.cu', 'hopper.cu', 'portable.cu', 'route.cu', 'rows.cu')
