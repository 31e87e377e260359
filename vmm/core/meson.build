lib_sources += files(
  'bus.c',
  'dirty.c',
  'exits.c',
  'kvm.c',
  'memory.c',
  'vcpu.c',
  'vcpu_stats.c',
  'vm.c',
)
