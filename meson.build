project('libvmm', 'c',
  version: '0.1.0',
  license: 'MIT',
  meson_version: '>= 1.0',
  default_options: ['c_std=gnu17', 'warning_level=2', 'buildtype=debugoptimized'])

cc = meson.get_compiler('c')
arch = {'x86_64': 'x86', 'aarch64': 'arm64'}.get(host_machine.cpu_family(), '')
if arch == '' or host_machine.system() != 'linux'
  error('libvmm needs Linux on x86-64 or arm64')
endif

add_project_arguments(
  '-D_GNU_SOURCE', '-DVMM_VERSION="@0@"'.format(meson.project_version()),
  '-Wshadow', '-Wstrict-prototypes', '-Wmissing-prototypes', '-Wformat=2', '-Wvla',
  '-fstack-protector-strong',
  language: 'c')
if get_option('fuzz')
  add_project_arguments('-fsanitize=fuzzer-no-link,address,undefined', '-fno-sanitize-recover=all',
    language: 'c')
  add_project_link_arguments('-fsanitize=address,undefined', language: 'c')
endif

public_includes = include_directories('vmm/include')
includes = [include_directories('.'), public_includes]

# Each folder adds to these.
lib_sources = []
lib_deps = [
  dependency('threads'),
  dependency('gnutls'),
  dependency('jansson'),
  dependency('liblz4'),
  dependency('liburing'),
  dependency('libxxhash'),
  dependency('zlib'),
]
program_sources = []
program_deps = [dependency('threads'), dependency('jansson'), dependency('libmicrohttpd')]

subdir('vmm/base')
subdir('uffd')
subdir('vmm/core')
subdir('arch')
subdir('devices')
subdir('guest')
subdir('vmm/machine')
subdir('vmm/migrate')
subdir('vmm/snapshot')
subdir('vmm/aging')
subdir('vmm/stress')
subdir('vmm/lib')
subdir('vmm/api')
subdir('vmm/cli')

subdir('vmm')

if get_option('tests') and not meson.is_subproject()
  subdir('tests')
endif
