cuda_library = []
nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: get_option('cuda'))
if not nvcc.found()
  subdir_done()
endif

# nvcc knows where its toolkit is, even when it is reached through a link or a wrapper.
nvcc_plan = run_command(nvcc, '--dryrun', '-c', 'any.cu', check: true).stderr()
release = run_command(nvcc, '--version', check: true).stdout().split('release ')[1].split(',')[0]
if release.version_compare('< 12.4') or not nvcc_plan.contains('#$ TOP=')
  problem = 'the CUDA back end needs NVIDIA\'s toolkit, 12.4 or later, and nvcc is ' + release
  assert(not get_option('cuda').enabled(), problem)
  warning(problem + '; it is left out')
  subdir_done()
endif
toolkit = nvcc_plan.split('#$ TOP=')[1].split('\n')[0]
if not cc.has_header('nccl.h', args: '-I' + toolkit / 'include', required: get_option('cuda'))
  warning('nvcc was found but nccl.h was not, so the CUDA back end is left out')
  subdir_done()
endif
toolkit_folders = [toolkit / 'lib64', toolkit / 'lib']
cuda_needs = [base, threads, dl, cc.find_library('rt'), cc.find_library('stdc++')]
foreach name : ['cudart_static', 'cublasLt']
  cuda_needs += cc.find_library(name, dirs: toolkit_folders)
endforeach

# Every GPU but Hopper runs the portable kernels. Their PTX serves those newer than the toolkit.
portable_code = ['sm_80', 'compute_80']
if release.version_compare('>= 12.8')
  portable_code += ['sm_100', 'sm_120']
endif
# No contraction, as in the C code.
nvcc_flags = ['-std=c++17', '-O3', '--fmad=false', '-I' + meson.project_source_root(),
  '-gencode=arch=compute_90a,code=sm_90a',
  '-gencode=arch=compute_80,code=[@0@]'.format(','.join(portable_code)),
  '-Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra,-Wno-missing-field-initializers']
if get_option('werror')
  nvcc_flags += ['--Werror=all-warnings', '-Xcompiler=-Werror']
endif
nvcc_compile = generator(nvcc,
  output: '@BASENAME@.o',
  depfile: '@BASENAME@.d',
  arguments: nvcc_flags + ['-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'],
)

subdir('attention')
subdir('delta')
subdir('experts')
subdir('linear')
cuda_sources = files('context.cu', 'group.cu', 'memory.cu', 'probe.cu', 'provider.cu', 'queue.cu',
  'ops/activation.cu', 'ops/add.cu', 'ops/columns.cu', 'ops/flat.cu', 'ops/nf4.cu', 'ops/norm.cu',
  'ops/rows.cu', 'ops/sample.cu', 'ops/score.cu')
cuda_sources += attention_sources + delta_sources + experts_sources + linear_sources

cuda_library = shared_module('baton-cuda',
  nvcc_compile.process(cuda_sources, preserve_path_from: meson.current_source_dir()),
  dependencies: cuda_needs,
  link_args: ['-Wl,--version-script=' + meson.current_source_dir() / 'exports.map'],
  link_depends: 'exports.map',
  install: true,
  install_dir: library_folder,
  install_rpath: ':'.join(toolkit_folders),
)
