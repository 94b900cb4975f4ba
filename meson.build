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
jansson = dependency('jansson')
libyaml = dependency('yaml-0.1')
zmq = dependency('libzmq')
pcre2 = dependency('libpcre2-8')
utf8proc = dependency('libutf8proc')
zlib = dependency('zlib')
libzip = dependency('libzip')
xxhash = dependency('libxxhash')
curl = dependency('libcurl')
crypto = dependency('libcrypto')
microhttpd = dependency('libmicrohttpd', version: '>= 0.9.71')

embed = find_program('tools/embed.sh')

subdir('common')
subdir('cuda')
subdir('coordinator')
subdir('shardd')
subdir('gend')
subdir('traind')
subdir('tools')
subdir('tests')

documents = get_option('datadir') / 'doc' / 'baton'
install_data('LICENSE', 'README.md', install_dir: documents)
install_subdir('docs', install_dir: documents)
install_subdir('examples', install_dir: documents,
  exclude_directories: ['sentiment/data', 'sentiment/runs'])
