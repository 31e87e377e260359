project('libvmm', 'c',
  version: '0.2.0',
  license: 'MIT',
  meson_version: '>= 0.61',
  default_options: ['c_std=gnu17', 'warning_level=2', 'buildtype=debugoptimized'])

cc = meson.get_compiler('c')
arch = {'x86_64': 'x86', 'aarch64': 'arm64'}.get(host_machine.cpu_family(), '')
if arch == '' or host_machine.system() != 'linux'
  error('libvmm needs Linux on x86-64 or arm64')
endif

# The oldest that is supported; docs/install.md has the same list.
oldest = {
  'gnutls': '3.7.1',
  'jansson': '2.13',
  'liblz4': '1.9.3',
  'libmicrohttpd': '0.9.72',
  'libseccomp': '2.5.1',
  'liburing': '2.0', # which is also what 2.1 tells pkg-config
  'libxxhash': '0.8.0',
  'zlib': '1.2.11',
}
oldest_compiler = {'gcc': '11', 'clang': '14'}.get(cc.get_id(), '0')

unmet = []
if cc.version().version_compare('<' + oldest_compiler)
  unmet += '@0@ @1@ (found @2@)'.format(cc.get_id(), oldest_compiler, cc.version())
endif
glibc_minor = cc.get_define('__GLIBC_MINOR__', prefix: '#include <limits.h>')
if glibc_minor == '' or glibc_minor.to_int() < 34
  unmet += 'glibc 2.34 (found @0@)'.format(glibc_minor == '' ? 'none' : '2.' + glibc_minor)
endif
linux_code = cc.get_define('LINUX_VERSION_CODE', prefix: '#include <linux/version.h>').to_int()
if linux_code < 0x050a00
  unmet += 'Linux headers 5.10 (found @0@.@1@)'.format(linux_code / 65536, linux_code / 256 % 256)
endif
libraries = {}
foreach name, version : oldest
  # libseccomp is for a program that runs during the build.
  library = dependency(name, native: name == 'libseccomp', required: false)
  if not library.found() or library.version().version_compare('<' + version)
    unmet += '@0@ @1@ (found @2@)'.format(name, version, library.found() ? library.version() : 'none')
  endif
  libraries += {name: library}
endforeach
if unmet.length() > 0
  error('libvmm needs at least ' + ', '.join(unmet) + '; see docs/install.md')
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
  # It is loaded when it is needed, so pkg-config must not ask an embedder to link it.
  declare_dependency(compile_args: '-idirafter' + libraries['gnutls'].get_variable('includedir')),
  libraries['jansson'],
  libraries['liblz4'],
  libraries['liburing'],
  libraries['libxxhash'],
  libraries['zlib'],
]
program_sources = []
program_deps = [
  dependency('threads'),
  libraries['jansson'],
  libraries['libmicrohttpd'],
  libraries['libxxhash'],
]

subdir('vmm/common')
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
