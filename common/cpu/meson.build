cpu_needs = [base, threads, cc.find_library('rt', required: false)]

# The kernels are compiled once for each instruction set, and one is picked at run time.
cpu_levels = {'baseline': []}
if host_machine.cpu_family() == 'x86_64'
  cpu_avx2 = ['-mavx2', '-mfma', '-mf16c']
  cpu_levels += {'avx2': cpu_avx2, 'avx512': cpu_avx2 + ['-mavx512f', '-mavx512vl']}
endif
cpu_kernel_sources = files('kernels/activation.c', 'kernels/attention.c', 'kernels/flat.c',
  'kernels/head.c', 'kernels/install.c', 'kernels/linear.c', 'kernels/norm.c', 'kernels/rows.c',
  'kernels/tile.c', 'kernels/tokens.c')
cpu_kernel_sources += files('kernels/add.c', 'kernels/grouped.c', 'kernels/nf4.c', 'kernels/routing.c')
cpu_kernel_sources += files('kernels/delta.c', 'kernels/delta_backward.c')
cpu_kernels = []
foreach level, flags : cpu_levels
  cpu_kernels += static_library('cpu_' + level, cpu_kernel_sources, dependencies: cpu_needs,
    c_args: flags + ['-DLEVEL=' + level, '-fno-math-errno'], override_options: ['optimization=3'])
endforeach

cpu = declare_dependency(
  link_with: static_library('cpu', 'cpu.c', 'group.c', 'host.c', 'pool.c', 'region.c',
    link_whole: cpu_kernels, dependencies: cpu_needs, override_options: ['optimization=3']),
  dependencies: cpu_needs,
)
