arrow_library = []
has_arrow = false
if get_option('arrow').disabled()
  subdir_done()
endif

if not add_languages('cpp', native: false, required: false)
  problem = 'there is no C++ compiler (g++)'
else
  search = run_command(python, files('find_libraries.py'), check: false)
  problem = search.returncode() == 0 ? '' : search.stderr().strip()
endif
if problem != ''
  problem += '. Reading Parquet and Arrow needs g++ and pip (python3-pip)'
  assert(not get_option('arrow').enabled(), problem + '; -Darrow=disabled does without')
  warning(problem + ', and is left out')
  subdir_done()
endif

has_arrow = true
found = search.stdout().strip().split('\n')
arrow_files = [found[1], found[2]]
arrow_library = shared_module('baton-arrow', 'module.cpp', 'row_writer.cpp',
  cpp_args: ['-std=c++20', '-isystem', found[0]],
  link_args: arrow_files + ['-Wl,--exclude-libs,ALL'],
  dependencies: base,
  override_options: ['b_sanitize=none'], # the programs have the sanitizers' one run time
  gnu_symbol_visibility: 'hidden',
  build_rpath: get_option('wheel') ? '' : import('fs').parent(found[1]), # a wheel would keep it
  install: true, install_dir: library_folder, install_rpath: '$ORIGIN',
)
install_data(arrow_files, install_dir: library_folder)
foreach file : found
  if file.endswith('.txt')
    install_data(file, install_dir: library_folder / 'arrow-licence')
  endif
endforeach
