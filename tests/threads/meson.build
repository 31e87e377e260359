# The monitor, with a guest of threads in KVM's place; see threads.h.
workload = meson.project_source_root() / 'guest/workload'
threads_whole = custom_target('workload-whole.o',
  input: ['platform.c', 'balloon.c', 'disk.c',
    workload / 'console.c', workload / 'cpus.c', workload / 'main.c',
    workload / 'memory.c', workload / 'slice.c', workload / 'spec.c'],
  depends: workload_elf, # which follows the headers
  depend_files: files('state.ld', 'threads.h'),
  output: 'workload-whole.o',
  command: guest_cc + ['-DWORKLOAD_ON_THREADS', '-fno-pie', '-fno-stack-protector', '-r', '-nostdlib',
    '-T', files('state.ld'), '@INPUT@', '-o', '@OUTPUT@'])
threads_sealed = custom_target('workload.o',
  input: threads_whole,
  output: 'workload.o',
  command: [find_program('objcopy'), '--wildcard', '--keep-global-symbol=threads_*', '@INPUT@', '@OUTPUT@'])
executable('vmm-threads', '../../vmm/cli/main.c', 'guest.c', threads_sealed,
  include_directories: includes,
  dependencies: test_deps,
  link_args: ['-no-pie', '-Wl,-z,now', detour_args],
  link_with: [program_parts, internals])
