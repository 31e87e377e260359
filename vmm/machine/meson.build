lib_sources += files(
  'access.c',
  'assemble.c',
  'baseline.c',
  'boot_file.c',
  'config.c',
  'job.c',
  'kvm.c',
  'machine.c',
  'sandbox/sandbox.c',
)

sandbox_policy = executable('sandbox-policy', 'sandbox/policy.c',
  include_directories: includes,
  c_args: '-D_GNU_SOURCE',
  dependencies: libraries['libseccomp'],
  native: true)
lib_sources += custom_target('sandbox_filters.c',
  output: 'sandbox_filters.c',
  command: [sandbox_policy, host_machine.cpu_family()],
  capture: true)
