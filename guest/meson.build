# Guest programs are built by hand so that no host flag (sanitizers, hardening, LTO) reaches them.
guest_cc = meson.get_compiler('c').cmd_array() + [
  '-std=gnu17', '-O2', '-Wall', '-Wextra', '-I' + meson.project_source_root(),
  '-ffile-prefix-map=' + meson.project_source_root() + '/=',
] + (get_option('werror') ? ['-Werror'] : [])

workload_arch = host_machine.cpu_family() == 'aarch64' ? 'arm64' : 'x86'
workload_flags = {
  'x86': ['-mno-red-zone', '-fcf-protection=none'],
  'arm64': ['-mno-outline-atomics', '-mbranch-protection=none', '-mstrict-align'],
}
workload_layout = files('workload' / workload_arch / 'link.ld')

workload_elf = custom_target(
  'workload.elf',
  input: files(
    'workload' / workload_arch / 'start.S',
    'workload' / workload_arch / 'platform.c',
    'workload/console.c',
    'workload/cpus.c',
    'workload/main.c',
    'workload/memory.c',
    'workload/ram.c',
    'workload/slice.c',
    'workload/spec.c',
  ),
  depend_files: workload_layout + files(
    'workload/memory.h',
    'workload/pattern.h',
    'workload/platform.h',
    'workload/runtime.h',
    'workload/slice.h',
    'workload/spec.h',
    'workload/stalls.h',
    'workload/walk.h',
  ),
  output: 'workload.elf',
  command: guest_cc + workload_flags[workload_arch] + [
    '-ffreestanding', '-nostdlib', '-static', '-fno-pie', '-fno-stack-protector',
    '-fno-asynchronous-unwind-tables', '-mgeneral-regs-only',
    '-Wl,--build-id=none,-z,max-page-size=4096',
    '-T', workload_layout, '@INPUT@', '-o', '@OUTPUT@',
  ],
  build_by_default: true,
)

lib_sources += files('builtin.c', 'workload/spec.c')
lib_sources += custom_target(
  'builtin_image.c',
  input: workload_elf,
  output: 'builtin_image.c',
  command: [find_program('embed.sh'), '@INPUT@'],
  capture: true,
)

guest_init = custom_target(
  'vmm-init',
  input: files('linux/init.c', 'linux/agent.c', 'linux/command.c', 'linux/image.c'),
  depend_files: files('linux/agent.h', 'linux/command.h', 'linux/image.h', 'linux/protocol.h'),
  output: 'vmm-init',
  command: guest_cc + ['-D_GNU_SOURCE', '-static', '-s', '@INPUT@', '-o', '@OUTPUT@'],
  install: true,
  # vmm-make-guest looks beside itself, and then in ../lib/vmm.
  install_dir: get_option('bindir') / '..' / 'lib' / 'vmm',
  install_mode: 'rwxr-xr-x',
)

configure_file(
  input: 'linux/vmm-make-guest',
  output: 'vmm-make-guest',
  copy: true,
  install: true,
  install_dir: get_option('bindir'),
  install_mode: 'rwxr-xr-x',
)

install_man('linux/vmm-make-guest.1')

# `vmm` runs these from ../lib/vmm/image, or in a build folder from ../guest/image.
subdir('image')
