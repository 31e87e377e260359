lib_sources += files(
  'boot_timer.c',
  'bus.c',
  'dirty.c',
  'exits.c',
  'halt.c',
  'kvm.c',
  'memory.c',
  'panic.c',
  'vcpu.c',
  'vcpu_stats.c',
  'vm.c',
)
