# The library with its internal symbols still visible, for the tests.
internals = static_library('vmm-internals', lib_sources,
  include_directories: includes,
  dependencies: lib_deps,
  gnu_symbol_visibility: 'hidden',
  override_options: ['b_lto=false'],
  pic: true)

# Everything of the executable but main(), which the fuzzers bring themselves.
program_parts = static_library('vmm-program', program_sources,
  include_directories: includes,
  dependencies: program_deps)

subdir('store')

if get_option('fuzz')
  subdir_done()
endif

version_script = meson.current_source_dir() / 'lib/libvmm.map'
shared = shared_library('vmm',
  link_whole: internals,
  link_args: '-Wl,--version-script=' + version_script,
  link_depends: version_script,
  dependencies: lib_deps,
  version: meson.project_version(),
  soversion: 0,
  install: true)

# The static library is one object with only the public symbols left global, so that names such
# as loop_create cannot clash with an embedder's.
merged = custom_target('merged.o',
  input: internals,
  output: 'merged.o',
  command: cc.cmd_array() + ['-r', '-nostdlib', '-o', '@OUTPUT@', '-Wl,--whole-archive', '@INPUT@'])
sealed = custom_target('libvmm.o',
  input: merged,
  output: 'libvmm.o',
  command: [find_program('objcopy'), '--localize-hidden', '@INPUT@', '@OUTPUT@'])
static = static_library('vmm', sealed, dependencies: lib_deps, install: true)

# Linked statically, it runs from any prefix and can reach nothing but the public calls.
executable('vmm', 'cli/main.c',
  include_directories: includes,
  dependencies: program_deps,
  link_args: detour_args,
  link_with: [program_parts, static],
  install: true)

# Out of the PATH, where Firecracker's own may be.
firecracker_dir = 'lib/vmm/firecracker'
executable('jailer', 'jailer/cgroup.c', 'jailer/main.c', 'jailer/root.c',
  include_directories: includes,
  install: true,
  install_dir: firecracker_dir)
install_symlink('firecracker',
  install_dir: firecracker_dir,
  pointing_to: '../../..' / get_option('bindir') / 'vmm')

install_headers('include/libvmm.h')
install_man('lib/libvmm.3')
import('pkgconfig').generate(shared,
  libraries_private: lib_deps,
  name: 'libvmm',
  filebase: 'libvmm',
  description: 'MicroVMs on KVM that can be migrated, snapshotted and aged')
meson.override_dependency('libvmm',
  declare_dependency(link_with: shared, include_directories: public_includes))
