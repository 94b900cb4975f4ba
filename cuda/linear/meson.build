linear_sources = files('adapter_gradients.cu', 'adapter_updates.cu', 'blas.cu', 'hopper.cu',
  'hopper_plan.cu', 'linear.cu', 'nf4.cu', 'persistent.cu', 'portable.cu')
