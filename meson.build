project('baton', 'c',
  version: '0.1.0',
  license: 'Apache-2.0',
  meson_version: '>= 0.61',
  default_options: ['c_std=c17', 'warning_level=2', 'optimization=2', 'debug=true', 'libdir=lib'],
)

cc = meson.get_compiler('c')
# No contraction: a fused multiply-add is written out where it is meant, so that two paths through
# one computation round alike.
add_project_arguments('-D_GNU_SOURCE', '-ffp-contract=off', '-Wshadow',
  '-DBATON_VERSION="@0@"'.format(meson.project_version()), language: 'c')

root = include_directories('.')
libm = cc.find_library('m')
threads = dependency('threads')
dl = cc.find_library('dl', required: false)

# Each library's variable, its name for pkg-config, its oldest version and its Debian package.
missing = []
foreach library : [
  ['crypto', 'libcrypto', '0', 'libssl-dev'],
  ['curl', 'libcurl', '0', 'libcurl4-openssl-dev'],
  ['jansson', 'jansson', '0', 'libjansson-dev'],
  ['libyaml', 'yaml-0.1', '0', 'libyaml-dev'],
  ['libzip', 'libzip', '0', 'libzip-dev'],
  ['microhttpd', 'libmicrohttpd', '0.9.71', 'libmicrohttpd-dev'],
  ['pcre2', 'libpcre2-8', '0', 'libpcre2-dev'],
  ['utf8proc', 'libutf8proc', '0', 'libutf8proc-dev'],
  ['xxhash', 'libxxhash', '0', 'libxxhash-dev'],
  ['zlib', 'zlib', '0', 'zlib1g-dev'],
  ['zmq', 'libzmq', '0', 'libzmq3-dev'],
]
  found = dependency(library[1], version: '>= ' + library[2], required: false)
  set_variable(library[0], found)
  missing += found.found() ? [] : library[3]
endforeach
if missing.length() > 0
  error('system libraries are missing. On Debian or Ubuntu, run:\n\n'
    + '    sudo apt-get install pkg-config ' + ' '.join(missing) + '\n')
endif

# pip puts what a wheel has under datadir into the environment's prefix, beside bin/.
if get_option('wheel')
  python = import('python').find_installation()
  library_folder = get_option('datadir') / get_option('libdir') / 'baton'
else
  python = find_program('python3')
  library_folder = get_option('libdir') / 'baton'
endif

embed = find_program('tools/embed.sh')

subdir('common')
subdir('cuda')
subdir('coordinator')
subdir('shardd')
subdir('gend')
subdir('traind')
subdir('tools')
subdir('tests')

if get_option('wheel')
  subdir('python')
  subdir_done()
endif

documents = get_option('datadir') / 'doc' / 'baton'
install_data('LICENSE', 'README.md', install_dir: documents)
install_subdir('docs', install_dir: documents)
install_subdir('examples', install_dir: documents,
  exclude_directories: ['sentiment/data', 'sentiment/runs'])
